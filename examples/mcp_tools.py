"""An agent whose tools come from an MCP server. With --serve, this file is that server."""

import sys


def serve():
    from mcp.server import MCPServer

    server, stock = MCPServer("stock", log_level="WARNING"), {"kettle": 3}

    @server.tool()
    def count(product: str) -> int:
        """How many of a product are in stock."""
        return stock.get(product, 0)

    @server.tool()
    def reorder(product: str, units: int) -> str:
        """Order more of a product."""
        stock[product] = count(product) + units
        return f"{stock[product]} in stock."

    server.run()


def main():
    from offline import live_or_scripted

    from symloop import Agent
    from symloop.mcp import MCP
    from symloop.simulator import Call

    def script(request):
        calls = [Call("count", {"product": "kettle"}), Call("reorder", {"product": "kettle", "units": 7})]
        return calls[request.step] if request.step < len(calls) else f"Kettles: {request.results[0]}"

    stock = MCP.stdio(sys.executable, __file__, "--serve", allow=["count", "reorder"], approval=["reorder"])
    agent = Agent(model=live_or_scripted(script), tools=[stock])
    result = agent.run_sync("Bring the stock of the product 'kettle' up to 10.")
    while result.approvals:
        decisions = {each.id: input(f"Allow {each.call.arguments}? [y/N] ") == "y" for each in result.approvals}
        result = agent.resume_sync(result.session, approvals=decisions)
    print(result.output)
    stock.close()


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
