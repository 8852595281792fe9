"""Writes docs/api.md from the docstrings, with griffe2md. `make docs` runs it."""

import re
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parents[1]
# None stands for every name that the module exports.
PUBLIC = {
    "symloop": None,
    "symloop.events": None,
    "symloop.mcp": ["MCP"],
    "symloop.providers": ["Anthropic", "OpenAI", "OpenAIChat", "OpenRouter", "Wrapper"],
    "symloop.cache": ["Strategy", "Layout", "Block", "Marker", "Wait", "Miss", "TrimPolicy", "History", "Clearable"],
    "symloop.testing": None,
    "symloop.simulator": ["Simulator", "Call", "Reply", "Fault"],
    "symloop.store": ["open_store"],
    "symloop.server": ["create_app"],
    "symloop.temporal": ["DurableAgent"],
    "symloop.telemetry": ["Tracing"],
}
# Of these classes, the rest is there for symloop's own use.
MEMBERS = {
    "Budget": ["usd", "tokens", "top_up"],
    "Run": ["session", "deps", "settings", "steps", "output", "usage", "spent", "use", "allows", "save"],
    "Session": [
        *("messages", "cost", "approvals", "open_calls", "full_output", "append"),
        *("to_json", "from_json", "to_messages", "from_messages"),
    ],
    **dict.fromkeys(PUBLIC["symloop.providers"], False),
}
STYLE = griffe2md.default_config | {
    "heading_level": 3,
    "members_order": "source",
    "show_root_full_path": False,
    "show_object_full_path": False,
    "show_root_members_full_path": False,
    "show_if_no_docstring": False,
    "show_signature_annotations": True,
    "show_bases": False,
    "summary": False,
    "line_length": 110,
}
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. The guides explain how the parts fit together.
The store's methods are in [The ledger](ledger.md#store-methods).
"""


def names_in(module):
    defined = [name for name, member in module.members.items() if not member.is_alias and member.is_class]
    return PUBLIC[module.path] or sorted(map(str, module.exports or defined))


def page():
    package = griffe.load("symloop", search_paths=[ROOT], docstring_parser="google", resolve_aliases=True)
    parts = [INTRODUCTION]
    for path in PUBLIC:
        module = package.modules_collection[path]
        parts.append(f"## `{path}`\n")
        for name in names_in(module):
            member = module[name].final_target if module[name].is_alias else module[name]
            parts.append(griffe2md.render_object_docs(member, STYLE | {"members": MEMBERS.get(name)}))
    # Signatures are not code to run, and types have no page here to link to.
    text = re.sub(r"\[([^\]]+)\]\(#[^)]*\)", r"\1", "\n".join(parts).replace("```python", "```py"))
    text = re.sub(r"\n\s*\n", "\n\n", text)
    # An attribute's heading would only repeat its one line.
    return re.sub(r"#### `\w+`\n\n```py\n(.*)\n```\n\n", r"**`\1`**: ", text).rstrip() + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(page())
