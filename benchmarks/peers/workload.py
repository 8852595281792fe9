"""What every contender is given: 20 async tools, a 16,000-character system prompt and 2 KB tool results."""

MODELS = {"anthropic": "claude-sonnet-5-6", "openai": "gpt-6.2-sol", "openai-chat": "gpt-5.4"}
MAX_OUTPUT_TOKENS = 4096
MAX_STEPS = 5000
INSTRUCTIONS = ("You keep the records of a warehouse. Look things up before you answer. " * 240)[:16_000]

on_last_call = None
"""Set to an async function to hold each conversation in its last tool call."""
calls = 0
result_chars = 2048


def _make_tool(number):
    async def look_up(query: str, remaining: int) -> str:
        """Look something up in one of the warehouse's registers.

        Args:
            query: What to look for.
            remaining: How many lookups will follow.
        """
        global calls
        calls += 1
        if on_last_call and not remaining:
            await on_last_call()
        return (f"Register {number}, entry {query}: twelve pallets, checked and shelved.\n" * 120)[:result_chars]

    look_up.__name__ = look_up.__qualname__ = f"look_up_{number}"
    return look_up


TOOLS = [_make_tool(number) for number in range(20)]


def prompt(requests, conversation=0):
    """The simulator's script reads the number of requests from this."""
    return f"{requests} requests, for conversation {conversation}"
