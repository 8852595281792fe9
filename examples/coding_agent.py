"""A coding agent that reads freely and asks before it writes. It works in a scratch folder."""

import tempfile
from pathlib import Path

from offline import live_or_scripted

from symloop import Agent, Budget, Context, ToolError, tool
from symloop.simulator import Call


def inside(root: Path, path: str) -> Path:
    target = (root / path).resolve()
    if not target.is_relative_to(root.resolve()):
        raise ToolError(f"{path} is outside the project.")
    return target


class Coder(Agent):
    instructions = "You fix bugs in a small Python project. Read before you write, and change as little as you can."
    budget = Budget(usd="0.50", per="run")

    @tool(idempotent=True)
    def list_files(self, context: Context[Path]) -> list[str]:
        """List the project's files."""
        return sorted(str(path.relative_to(context.deps)) for path in context.deps.rglob("*") if path.is_file())

    @tool(idempotent=True)
    def read_file(self, context: Context[Path], path: str) -> str:
        """Read a file."""
        return inside(context.deps, path).read_text()

    @tool(approval=True, sequential=True)
    def write_file(self, context: Context[Path], path: str, text: str) -> str:
        """Replace a file's whole text."""
        inside(context.deps, path).write_text(text)
        return "Written."


def ask(call) -> bool:
    try:
        return input(f"Allow {call.name}({call.arguments!r})? [y/N] ").strip().lower() == "y"
    except EOFError:
        return False


def script(request):
    steps = [
        Call("list_files"),
        Call("read_file", {"path": "mean.py"}),
        Call("write_file", {"path": "mean.py", "text": "def mean(values):\n    return sum(values) / len(values)\n"}),
    ]
    return steps[request.step] if request.step < len(steps) else f"It divided by one too many. {request.results[0]}"


if __name__ == "__main__":
    coder = Coder(model=live_or_scripted(script))
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        (project / "mean.py").write_text("def mean(values):\n    return sum(values) / (len(values) + 1)\n")
        result = coder.run_sync("mean([2, 2]) is not 2. Fix it.", deps=project)
        while result.approvals:
            decisions = {approval.id: ask(approval.call) for approval in result.approvals}
            result = coder.resume_sync(result.session, approvals=decisions, deps=project)
        print(f"{result.output}\n\n{(project / 'mean.py').read_text()}\nThe session cost ${result.session.cost}.")
