"""Each framework as its docs would have it, with its best caching setting for a fast loop.

A contender takes a protocol and returns an async function from a prompt to the answer.
"""

import tempfile

from benchmarks.peers.workload import INSTRUCTIONS, MAX_OUTPUT_TOKENS, MAX_STEPS, MODELS, TOOLS

EPHEMERAL = {"type": "ephemeral"}


def symloop_agent(protocol, token_limit=None, **settings):
    from symloop import Agent, Budget

    return Agent(
        model=f"{protocol}:{MODELS[protocol]}",
        instructions=INSTRUCTIONS,
        tools=TOOLS,
        max_steps=MAX_STEPS,
        max_output_tokens=MAX_OUTPUT_TOKENS,
        budget=Budget(tokens=token_limit) if token_limit else Budget(usd=100_000),
        **settings,
    )


def symloop(protocol, **settings):
    agent = symloop_agent(protocol, **settings)

    async def run(prompt):
        return (await agent.run(prompt)).output

    return run


def symloop_sqlite(protocol):
    folder = tempfile.TemporaryDirectory()
    run = symloop(protocol, store=f"sqlite:///{folder.name}/bench.db")
    run.folder = folder
    return run


def symloop_trim(protocol):
    return symloop(protocol, trim=True)


def tool_runner(protocol):
    import anthropic

    client, tools = anthropic.AsyncAnthropic(), [anthropic.beta_async_tool(tool) for tool in TOOLS]

    async def run(prompt):
        runner = client.beta.messages.tool_runner(
            model=MODELS[protocol],
            max_tokens=MAX_OUTPUT_TOKENS,
            system=[{"type": "text", "text": INSTRUCTIONS, "cache_control": EPHEMERAL}],
            tools=tools,
            messages=[{"role": "user", "content": prompt}],
            cache_control=EPHEMERAL,
        )
        return (await runner.until_done()).content[-1].text

    return run


def pydantic_ai(protocol, token_limit=None):
    from pydantic_ai import Agent, RunUsage, UsageLimitExceeded, UsageLimits

    settings = {"max_tokens": MAX_OUTPUT_TOKENS}
    if protocol == "anthropic":
        settings |= {"anthropic_cache": True, "anthropic_cache_instructions": True}
    prefix = {"openai": "openai-responses"}.get(protocol, protocol)
    agent = Agent(f"{prefix}:{MODELS[protocol]}", instructions=INSTRUCTIONS, tools=TOOLS, model_settings=settings)
    limits = UsageLimits(request_limit=None, total_tokens_limit=token_limit)
    shared = RunUsage() if token_limit else None

    async def run(prompt):
        try:
            return (await agent.run(prompt, usage_limits=limits, usage=shared)).output
        except UsageLimitExceeded:
            return None

    return run


def langchain(protocol, first_middleware=()):
    from langchain.agents import create_agent
    from langchain_core.tools import tool

    if protocol == "anthropic":
        from langchain_anthropic import ChatAnthropic
        from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

        model = ChatAnthropic(model=MODELS[protocol], max_tokens=MAX_OUTPUT_TOKENS)
        middleware = [AnthropicPromptCachingMiddleware()]
    else:
        from langchain_openai import ChatOpenAI

        model = ChatOpenAI(model=MODELS[protocol], max_tokens=MAX_OUTPUT_TOKENS, use_responses_api=protocol == "openai")
        middleware = []
    tools = [tool(function, parse_docstring=True) for function in TOOLS]
    agent = create_agent(model, tools, system_prompt=INSTRUCTIONS, middleware=[*first_middleware, *middleware])

    async def run(prompt):
        state = await agent.ainvoke({"messages": [("user", prompt)]}, {"recursion_limit": 4 * MAX_STEPS})
        return state["messages"][-1].text

    return run


def langchain_editing(protocol):
    """Its defaults: above 100,000 tokens, clear all but the last three results."""
    from langchain.agents.middleware import ContextEditingMiddleware

    return langchain(protocol, [ContextEditingMiddleware()])


def agno(protocol):
    from agno.agent import Agent

    if protocol == "anthropic":
        from agno.models.anthropic import Claude

        automatic = {"cache_control": EPHEMERAL}
        model = Claude(
            MODELS[protocol], max_tokens=MAX_OUTPUT_TOKENS, cache_system_prompt=True, request_params=automatic
        )
    else:
        from agno.models.openai import OpenAIChat, OpenAIResponses

        model = OpenAIResponses(MODELS[protocol], store=False) if protocol == "openai" else OpenAIChat(MODELS[protocol])
    agent = Agent(model=model, system_message=INSTRUCTIONS, tools=list(TOOLS), telemetry=False)

    async def run(prompt):
        return (await agent.arun(prompt)).content

    return run


def openai_agents(protocol):
    import agents

    agents.set_tracing_disabled(True)
    agents.set_default_openai_api("responses" if protocol == "openai" else "chat_completions")
    tools = [agents.function_tool(tool) for tool in TOOLS]
    agent = agents.Agent(name="bench", model=MODELS[protocol], instructions=INSTRUCTIONS, tools=tools)

    async def run(prompt):
        return (await agents.Runner.run(agent, prompt, max_turns=MAX_STEPS)).final_output

    return run


def symloop_stream(protocol):
    from symloop.events import TextDelta

    agent = symloop_agent(protocol).replace(tools=[])

    async def run(prompt):
        return [event.text async for event in agent.stream(prompt) if isinstance(event, TextDelta)]

    return run


def sdk_stream(protocol):
    if protocol == "anthropic":
        import anthropic

        messages = anthropic.AsyncAnthropic().messages
        kind, field = "text", "text"

        def start(said):
            return messages.stream(
                model=MODELS[protocol], max_tokens=MAX_OUTPUT_TOKENS, system=INSTRUCTIONS, messages=said
            )
    else:
        import openai

        client, system = openai.AsyncOpenAI(), {"role": "developer", "content": INSTRUCTIONS}
        kind, field = "response.output_text.delta" if protocol == "openai" else "content.delta", "delta"

        def start(said):
            if protocol == "openai":
                return client.responses.stream(model=MODELS[protocol], input=[system, *said])
            return client.chat.completions.stream(model=MODELS[protocol], messages=[system, *said])

    async def run(prompt):
        async with start([{"role": "user", "content": prompt}]) as stream:
            return [getattr(event, field) async for event in stream if event.type == kind]

    return run
