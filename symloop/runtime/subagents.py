"""An agent as another's tool."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from symloop.errors import ToolError
from symloop.results import Outcome, Result


def delegate_to(run_agent: Callable[[str], Awaitable[Result]]) -> Callable[[str], Awaitable[object]]:
    async def delegate(task: str) -> object:
        """Hand a task to another agent.

        Args:
            task: What to do, with all the context that it needs. It sees nothing else of this conversation.
        """
        if not task.strip():
            raise ToolError("The task is empty.")
        result = await run_agent(task)
        if result.outcome is Outcome.DONE:
            return result.output
        so_far = "" if result.output is None else f" Its answer so far: {result.output}"
        raise ToolError(f"The agent stopped early ({result.outcome}).{so_far}")

    return delegate
