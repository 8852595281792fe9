"""An agent as a class: tools as methods, a typed answer, and one step of the loop overridden."""

from dataclasses import dataclass

from offline import live_or_scripted

from symloop import Agent, Budget, ToolError, tool
from symloop.simulator import Call

STOCK = {"kettle": 3, "toaster": 0}


@dataclass
class Availability:
    product: str
    in_stock: bool


class Shop(Agent):
    instructions = "Say whether a product is in stock."
    output_type = Availability
    budget = Budget(usd="0.25", per="run")

    @tool
    def count(self, product: str) -> int:
        """Count the units in the warehouse.

        Args:
            product: A singular name in lower case.
        """
        if product not in STOCK:
            raise ToolError(f"We sell only: {', '.join(STOCK)}.")
        return STOCK[product]

    async def run_tool(self, run, call):
        print(f"step {run.steps}: {call.name}({call.arguments})")
        return await super().run_tool(run, call)


if __name__ == "__main__":
    script = [Call("count", {"product": "kettle"}), Call("final_answer", {"product": "kettle", "in_stock": True})]
    result = Shop(model=live_or_scripted(script)).run_sync("Do you have kettles?")
    print(f"{result.output} for ${result.cost}")
