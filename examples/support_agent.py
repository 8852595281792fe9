"""A support agent with a stored conversation and a daily budget for each customer."""

import asyncio
import tempfile

from offline import live_or_scripted

from symloop import Agent, Budget, Context, ToolError, tool
from symloop.simulator import Call
from symloop.store import open_store

ORDERS = {("customer-1", "7"): "shipped on Monday", ("customer-2", "8"): "being packed"}


class Support(Agent):
    instructions = "Answer questions about the customer's orders, in a sentence."
    budget = Budget(usd="0.05", name="support", per="user", period="day")
    max_output_tokens = 1000

    @tool
    async def order_status(self, context: Context[None], order_id: str) -> str:
        """Look up one of this customer's orders."""
        if (context.user, order_id) not in ORDERS:
            raise ToolError("This customer has no such order.")
        return ORDERS[context.user, order_id]


def script(request):
    if request.results:
        return f"Your order: {request.results[0]}"
    return Call("order_status", {"order_id": request.prompt.rstrip("?").split()[-1]})


async def main(folder):
    store = open_store(f"sqlite:///{folder}/support.db")
    support = Support(model=live_or_scripted(script), store=store)

    async def ask(user, question):
        result = await support.run(question, user=user, session="help")
        print(f"{user}: {question} -> {result.output or result.outcome}")

    await ask("customer-1", "Where is order 7?")
    await ask("customer-1", "And order 8?")
    await store.set_limit("support", user="customer-2", usd=0)
    await ask("customer-2", "Where is order 8?")
    await store.top_up("support", user="customer-2", usd="0.05")
    print("after a top-up ->", (await support.resume("help", user="customer-2")).output)
    for balance in await store.balances(name="support"):
        print(f"{balance.label}: ${balance.spent.usd} spent")
    await store.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch))
