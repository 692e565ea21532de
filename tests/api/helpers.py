"""What the dialects' tests share."""

from openai.types.responses import ResponseStreamEvent
from openresponses_types import types
from pydantic import TypeAdapter

from tests.support.hubs import events_in

OPENAI_EVENT = TypeAdapter(ResponseStreamEvent)


def validate_as_open_responses(event):
    if (text := event.get("response", {}).get("text")) and "schema" in text["format"]:
        # Open Responses allows only null where OpenAI demands the schema.
        event = event | {"response": event["response"] | {"text": {"format": text["format"] | {"schema": None}}}}
    # Open Responses calls OpenAI's and gpt-oss's `reasoning_text` events `reasoning`.
    kind = event["type"].replace("reasoning_text", "reasoning")
    name = "".join(word.title() for word in kind.replace("_", ".").split("."))
    getattr(types, f"{name}StreamingEvent").model_validate(event | {"type": kind})


def stream(hub, open_responses=True, **body):
    """A Responses stream's events, each validated. Open Responses has no namespaces or custom tools."""
    response = hub.post("/v1/responses", json=body | {"stream": True})
    events = events_in(response)
    assert [line[7:] for line in response.text.split("\n") if line.startswith("event: ")] == [e["type"] for e in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events))) and "[DONE]" not in response.text
    for event in events:
        OPENAI_EVENT.validate_python(event)
        if open_responses:
            validate_as_open_responses(event)
    return events


def job_of(hub, path, /, **body):
    """What a request asks of the model."""
    jobs = []
    hub.puppet.before_step = lambda chunks: jobs.append(chunks[0].job)
    try:
        hub.ok("POST", path, **body)
    finally:
        hub.puppet.before_step = None
    return jobs[0]
