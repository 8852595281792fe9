"""`symloop strategies`."""

from __future__ import annotations

from symloop.cache import describe_strategy, resolve_policy, strategy_names
from symloop.cli.common import ImportOption, JsonOption, import_source
from symloop.cli.terminal import print_json, print_table


def strategies(imports: ImportOption = None, as_json: JsonOption = False) -> None:
    """List the cache strategies."""
    for source in imports or ():
        import_source(source)
    default = resolve_policy().name
    found = {name: describe_strategy(name) for name in strategy_names()}
    if as_json:
        print_json([{"name": name, "description": text, "default": name == default} for name, text in found.items()])
    else:
        rows = ((f"{name} (default)" if name == default else name, text) for name, text in found.items())
        print_table(("strategy", "what it does"), rows)
