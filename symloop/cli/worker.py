"""`symloop worker`: serve an agent's durable runs."""

from __future__ import annotations

import asyncio
import signal
from typing import Annotated

import typer

from symloop.cli.common import AgentArgument, StoreOption, blocking, default_store, load_agent, place_of

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@blocking
async def worker(
    target: AgentArgument,
    store: StoreOption = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Temporal's. The default is TEMPORAL_ADDRESS, or localhost:7233."),
    ] = None,
    task_queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="The default is symloop. and the agent's name.")
    ] = None,
    max_runs: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="How many may run at once.")] = 100,
) -> None:
    """Run an agent's durable runs, as a Temporal worker."""
    from symloop.temporal import DurableAgent

    agent = load_agent(target)
    kept = default_store(store, agent)
    await kept.ping()
    durable = await DurableAgent.connect(agent.replace(store=kept), address, task_queue=task_queue)
    async with durable.worker(max_runs=max_runs):
        stopping = _on_first_signal()
        typer.echo(f"Serving task queue {durable.task_queue!r}, with the store {place_of(kept)}.", err=True)
        await stopping.wait()
        typer.echo("Letting each run finish its step. A second signal stops at once.", err=True)
    await agent.shut_down()


def _on_first_signal() -> asyncio.Event:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stopping.set)

    for number in _SIGNALS:
        signal.signal(number, stop)
    return stopping
