"""What a tool can return to end the run, or to hand the conversation to another agent."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from symloop.config import Settings, name_of
from symloop.errors import ConfigError
from symloop.messages import Message, Text, to_json
from symloop.runtime.compiled import partial_answer
from symloop.runtime.run import Run
from symloop.session import Finished


@dataclass(frozen=True, slots=True)
class Finish:
    """Return this from a tool to end the run as `done` with this output, without asking the model again."""

    output: Any = None


@dataclass(frozen=True, slots=True)
class Handoff:
    """Return this from a tool to hand the conversation to an agent in `handoffs`, or back to one that had it.

    `agent` is that agent or its name. It goes on under the same budgets, and reads `note` as the tool's result.
    """

    agent: Settings | str
    note: str = ""


class HandedOff(Exception):
    """Leaves one agent's loop, so that another's can go on."""


class UnknownHandoff(ConfigError):
    """A mistake in the program, which the caller must hear of. Other errors in a tool go to the model."""


def record_ending(run: Run, ending: Finish | Handoff) -> object:
    """Add the ending to the log, to be saved with the tool's result, and give what that result should say."""
    session, activity = run.session, run.tool_activity
    assert session.run is not None
    if session.finished or session.run.agents != run.agents:
        return "Not followed: another call of this turn has already ended it."
    if isinstance(ending, Finish):
        from pydantic_core import to_jsonable_python

        session.append(Finished(to_json(to_jsonable_python(ending.output, fallback=str, bytes_mode="base64"))))
        activity.finish_output = (ending.output,)
        return "Finished." if ending.output is None else ending.output
    name = ending.agent if isinstance(ending.agent, str) else name_of(ending.agent)
    if name in run.agents:
        agents = run.agents[: run.agents.index(name) + 1]
    elif name in map(name_of, run.settings.handoffs):
        agents = (*run.agents, name)
    else:
        raise UnknownHandoff(
            f"{run.settings.name} cannot hand off to {name}. List that agent in its handoffs=[...], "
            "where a resumed run can find it again."
        )
    session.append(replace(session.run, agents=agents))
    return f"The conversation is handed to {name}. {ending.note}".strip()


def finished_output(run: Run, finished: Finished) -> Any:
    """The output that a tool ended the run with: the object itself, or in a resumed run what was saved of it."""
    if run.tool_activity.finish_output:
        return run.tool_activity.finish_output[0]
    typed = run.answer_tool and partial_answer(Message("assistant", (Text(finished.output_json),)), run.answer_tool)
    return json.loads(finished.output_json) if typed is None else typed
