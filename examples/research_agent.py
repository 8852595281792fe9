"""A lead that hands questions to researchers. Each has a budget of its own, inside the lead's."""

import asyncio
import pydoc

from offline import live_or_scripted

from symloop import Agent, Budget, ToolError, events, tool
from symloop.simulator import Call, Reply

MODULES = ("bisect", "collections", "heapq", "queue")


class Researcher(Agent):
    """Answers one question from the documentation of Python's standard library."""

    instructions = f"Read the module's documentation, then answer in two sentences. You can read: {MODULES}."
    max_output_tokens = 1000

    @tool(idempotent=True)
    def read_docs(self, module: str) -> str:
        """Read a module's documentation."""
        if module not in MODULES:
            raise ToolError(f"Choose one of {MODULES}.")
        return pydoc.plain(pydoc.render_doc(module))[:8000]


def script(request):
    if "read_docs" in request.tools:
        return (
            request.results[0].splitlines()[3].strip()
            if request.step
            else Call("read_docs", {"module": request.prompt})
        )
    if request.step:
        return "Use heapq. The researchers found: " + " ".join(request.results)
    return Reply(calls=[Call("research", {"task": module}) for module in ("bisect", "heapq", "queue")])


async def main():
    model = live_or_scripted(script)
    research = Researcher(model=model).as_tool(name="research", budget=Budget(usd="0.10", per="run"))
    lead = Agent(model=model, instructions="Ask one researcher about each candidate, then decide.", tools=[research])
    question = "Which suits a priority queue in one thread: bisect, heapq or queue?"
    async for event in lead.stream(question, budget=Budget(usd="0.50")):
        match event:
            case events.TextDelta(text=text):
                print(text, end="", flush=True)
            case events.SubagentEvent(event=events.RunFinished(result=result)):
                print(f"[a researcher is {result.outcome}, for ${result.cost}]")
            case events.RunFinished(result=result):
                print(f"\nIn all: ${result.cost}")


if __name__ == "__main__":
    asyncio.run(main())
