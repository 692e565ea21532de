"""Uses each framework as its own quick start does, and prints what came of it as JSON.

Run by test_frameworks.py, in the environment of requirements.txt, with the hub's URL as its argument.
"""

import asyncio
import json
import os
import sys
import traceback
from typing import Literal

URL = f"{sys.argv[1]}/v1"
os.environ |= {
    "OPENAI_BASE_URL": URL,
    "OPENAI_API_BASE": URL,
    "OPENAI_API_KEY": "none",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}

from pydantic import BaseModel, Field  # noqa: E402

TEXT, TOOL, STRUCTURED, TOO_LONG = "Say hello.", "Bowl an over.", "Pick an action.", "hello world " * 9000


class Action(BaseModel, extra="forbid"):  # or a random model invents keys without end
    bowler: Literal["pace", "spin"]
    overs: int = Field(ge=1, le=4)


def bowl(bowler: str) -> str:
    """Bowl an over."""
    return f"wicket for {bowler}"


def refusal(call):
    try:
        call()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__]


def langchain(**options):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="local", base_url=URL, **options)
    yield "text", model.invoke(TEXT).text
    yield "stream", [chunk.text for chunk in model.stream(TEXT)]
    with_tools, messages = model.bind_tools([tool(bowl)]), [HumanMessage(TOOL)]
    while (reply := with_tools.invoke(messages)).tool_calls:
        messages += [reply, *map(tool(bowl).invoke, reply.tool_calls)]
    yield "tools", reply.text
    yield "structured", model.with_structured_output(Action).invoke(STRUCTURED).model_dump()
    yield "too_long", refusal(lambda: model.invoke(TOO_LONG))


def lite(model, api_base):
    import litellm

    litellm.telemetry = False
    litellm.suppress_debug_info = True

    def ask(*messages, **more):
        return litellm.completion(model=model, api_base=api_base, api_key="none", messages=list(messages), **more)

    def user(text):
        return {"role": "user", "content": text}

    yield "text", ask(user(TEXT)).choices[0].message.content
    yield "stream", [chunk.choices[0].delta.content or "" for chunk in ask(user(TEXT), stream=True)]
    parameters = {"type": "object", "properties": {"bowler": {"type": "string"}}}
    tools, messages = [{"type": "function", "function": {"name": "bowl", "parameters": parameters}}], [user(TOOL)]
    while (reply := ask(*messages, tools=tools).choices[0].message).tool_calls:
        (call,) = reply.tool_calls
        result = bowl(**json.loads(call.function.arguments))
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
    yield "tools", reply.content
    yield "structured", json.loads(ask(user(STRUCTURED), response_format=Action).choices[0].message.content)
    yield "too_long", refusal(lambda: ask(user(TOO_LONG)))


def pydantic_ai(api):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, api)("local", provider=OpenAIProvider(base_url=URL, api_key="none"))

    async def run():
        async with Agent(model).run_stream(TEXT) as result:
            streamed = [text async for text in result.stream_text(delta=True, debounce_by=None)]
        return {
            "text": (await Agent(model).run(TEXT)).output,
            "stream": streamed,
            "tools": (await Agent(model, tools=[bowl]).run(TOOL)).output,
            "structured": (await Agent(model, output_type=Action).run(STRUCTURED)).output.model_dump(),
        }

    return asyncio.run(run()).items()


def openai_agents(api):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    agents.set_default_openai_api(api)
    agents.set_default_openai_client(AsyncOpenAI(base_url=URL, api_key="none"), use_for_tracing=False)

    async def answer(prompt, **options):
        return (await agents.Runner.run(agents.Agent("captain", **options), prompt)).final_output

    async def run():
        events = agents.Runner.run_streamed(agents.Agent("captain"), TEXT).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return {
            "text": await answer(TEXT),
            "stream": [event.delta for event in raw if event.type == "response.output_text.delta"],
            "tools": await answer(TOOL, tools=[agents.function_tool(bowl)]),
            "structured": (await answer(STRUCTURED, output_type=Action)).model_dump(),
        }

    return asyncio.run(run()).items()


CLIENTS = {
    "langchain, chat": langchain,
    "langchain, responses": lambda: langchain(use_responses_api=True),
    "litellm, chat": lambda: lite("openai/local", URL),
    "litellm, messages": lambda: lite("anthropic/local", sys.argv[1]),
    "pydantic-ai, chat": lambda: pydantic_ai("OpenAIChatModel"),
    "pydantic-ai, responses": lambda: pydantic_ai("OpenAIResponsesModel"),
    "openai-agents, chat": lambda: openai_agents("chat_completions"),
    "openai-agents, responses": lambda: openai_agents("responses"),
}

results = {}
for name, client in CLIENTS.items():
    try:
        results[name] = dict(client())
    except Exception:
        results[name] = {"failure": traceback.format_exc()[-3000:]}
print(json.dumps(results))
