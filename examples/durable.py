"""A run that waits for an approval while its worker is replaced. Start `temporal server start-dev` first."""

import asyncio
import tempfile

from offline import live_or_scripted

from symloop import Agent, Budget, tool
from symloop.simulator import Call
from symloop.store import open_store
from symloop.temporal import DurableAgent


class Refunds(Agent):
    instructions = "Refund the orders that you are asked to."

    @tool(approval=True)
    async def refund(self, order: int) -> str:
        """Refund an order in full."""
        return f"Order {order} is refunded."


def script(request):
    return request.results[0] if request.results else Call("refund", {"order": 7})


async def main(folder):
    store = open_store(f"sqlite:///{folder}/refunds.db")  # For several hosts, postgresql://...
    durable = await DurableAgent.connect(Refunds(model=live_or_scripted(script), store=store))
    run = await durable.start("Refund order 7.", budget=Budget(usd="0.50"))

    async with durable.worker():
        print("Waiting:", [approval.call.arguments for approval in await run.approvals()])

    print("That worker is gone, and another takes over.")
    async with durable.worker():
        while approvals := await run.approvals():
            await run.decide({approval.id: True for approval in approvals})
        result = await run.result()
    print(f"{result.output} (${result.cost})")
    await store.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
