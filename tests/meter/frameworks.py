"""Each framework's own tool loop through a meter: with thinking, typed output and a second turn."""

import json

import anthropic
import openai
from pydantic import BaseModel

from symloop.simulator import Call, Reply
from tests.kit import LONG_INSTRUCTIONS, MODEL_ID
from tests.meter.kit import GPT

THINKING = {"type": "adaptive"}
TURNS = ("Look up two keys.", "And two more.")


class Answer(BaseModel):
    value: int


def lookup(key: str) -> str:
    """Look a key up.

    Args:
        key: Which one.
    """
    return f"The value of {key}. " * 100


def script():
    """Two calls of the tool in each turn, and then the answer, in whichever form the request asks for it."""
    steps = iter(range(100))

    def play(request):
        if (step := next(steps)) % 3 < 2:
            return Reply(calls=[Call("lookup", {"key": f"k{step}"})], thinking="I need another key.")
        if answer_tools := set(request.tools) - {"lookup"}:
            return Reply(calls=[Call(answer_tools.pop(), {"value": 7})], thinking="I have both.")
        return Reply(json.dumps({"value": 7}), thinking="I have both.")

    return play


async def pydantic_ai(meter, url, *, stream, api):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    http = meter.async_http_client()
    if api == "anthropic":
        provider = AnthropicProvider(base_url=url, api_key="key", http_client=http)
        model, output = AnthropicModel(MODEL_ID, provider=provider, settings={"anthropic_thinking": THINKING}), Answer
    else:
        provider = OpenAIProvider(base_url=f"{url}/v1", api_key="key", http_client=http)
        model = OpenAIResponsesModel(GPT, provider=provider, settings={"openai_reasoning_effort": "low"})
        output = NativeOutput(Answer)
    agent, history, answers = Agent(model, instructions=LONG_INSTRUCTIONS, tools=[lookup], output_type=output), None, []
    for turn in TURNS:
        if stream:
            async with agent.run_stream(turn, message_history=history) as result:
                answers.append(await result.get_output())
        else:
            answers.append((result := await agent.run(turn, message_history=history)).output)
        history = result.all_messages()
    return answers


async def langchain(meter, url, *, stream, api):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    clients = {"api_key": "key", "http_client": meter.http_client(), "http_async_client": meter.async_http_client()}
    if api == "anthropic":
        model = ChatAnthropic(model=MODEL_ID, base_url=url, thinking=THINKING, streaming=stream, **clients)
    else:
        model = ChatOpenAI(model=GPT, base_url=f"{url}/v1", reasoning={"effort": "low"}, streaming=stream, **clients)
    agent = create_agent(model, [lookup], system_prompt=LONG_INSTRUCTIONS, response_format=ProviderStrategy(Answer))
    first = agent.invoke({"messages": [("user", TURNS[0])]})
    second = await agent.ainvoke({"messages": [*first["messages"], ("user", TURNS[1])]})
    return [first["structured_response"], second["structured_response"]]


async def openai_agents(meter, url, *, stream, api):
    import agents

    agents.set_tracing_disabled(True)
    client = meter.wrap(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key"))
    agents.set_default_openai_client(client, use_for_tracing=False)
    agent = agents.Agent(
        "clerk",
        instructions=LONG_INSTRUCTIONS,
        model=GPT,
        model_settings=agents.ModelSettings(reasoning={"effort": "low"}),
        tools=[agents.function_tool(lookup)],
        output_type=Answer,
    )
    history, options, answers = [], {"auto_previous_response_id": api == "held history"}, []
    async with client:
        for turn in TURNS:
            prompt = [*history, {"role": "user", "content": turn}]
            if stream:
                result = agents.Runner.run_streamed(agent, prompt, **options)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, prompt, **options)
            answers.append(result.final_output)
            if api == "held history":
                options["previous_response_id"] = result.last_response_id
            else:
                history = result.to_input_list()
    return answers


async def tool_runner(meter, url, *, stream, api):
    messages, answers = [], []
    with meter.wrap(anthropic.Anthropic(base_url=url, api_key="key")) as client:
        for turn in TURNS:
            messages.append({"role": "user", "content": turn})
            runner = client.beta.messages.tool_runner(
                model=MODEL_ID,
                max_tokens=4096,
                system=LONG_INSTRUCTIONS,
                thinking=THINKING,
                tools=[anthropic.beta_tool(lookup)],
                output_format=Answer,
                messages=list(messages),
                stream=stream,
            )
            for step in runner:
                message = step.get_final_message() if stream else step
                messages.append(message.to_param())
                messages += filter(None, [runner.generate_tool_call_response()])
            answers.append(message.parsed_output)
    return answers
