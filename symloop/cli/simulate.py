"""`symloop simulate`."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Annotated

import typer

from symloop.cli.common import JsonOption, members_at
from symloop.cli.terminal import dollars, note, print_json, say
from symloop.errors import ConfigError


def simulate(
    port: Annotated[int, typer.Option("--port", metavar="PORT", help="On 127.0.0.1. With 0, any free one.")] = 0,
    script: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="What to reply: a list, or a function of the request.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Serve simulated model providers on this machine."""
    from symloop.simulator import Simulator

    simulator = Simulator(keep_requests=False)
    if script:
        members, name = members_at(script, "a script")
        if not (callable(found := members.get(name)) or isinstance(found, list | tuple)):
            raise ConfigError(f"{script} is not a script. Name a list of replies, or a function of the request.")
        simulator.script = found
    with simulator.serve(port) as url, suppress(KeyboardInterrupt):
        if as_json:
            print_json({"url": url, "environ": simulator.environ(url)})
        else:
            for variable, value in simulator.environ(url).items():
                say(f"export {variable}={value}")
        note(f"Simulating at {url}. Paste those lines into another shell. Ctrl-C stops it.", "dim")
        while True:
            time.sleep(3600)
    note(f"The simulated bill is {dollars(simulator.bill)}.")
