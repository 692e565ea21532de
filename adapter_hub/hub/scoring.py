"""The log-probability of a given continuation."""

from adapter_hub.errors import BadRequest
from adapter_hub.hub.models import Model
from adapter_hub.hub.requests import Plan, RawPrompt, Request, check_text_length, encode, plan, render
from adapter_hub.text.chat import Chat


def plan_scoring(
    model: Model, prompt: Chat | RawPrompt, continuation: str, end_turn: bool = False, background: bool = False
) -> Plan:
    form = model.text.format
    check_text_length(model, len(continuation))
    if isinstance(prompt, Chat):
        rendered = render(model, prompt)
        ids, text = rendered.ids, rendered.text
    else:
        ids, text = encode(model, prompt), prompt if isinstance(prompt, str) else ""
    # Training tokenizes prompt and reply as one text. That is followed unless a token would span the two.
    alone, together = form.vocabulary.encode(text), form.vocabulary.encode(text + continuation)
    added = together[len(alone) :] if together[: len(alone)] == alone else form.vocabulary.encode(continuation)
    if end_turn and form.turn_end is not None:
        added.append(form.turn_end)
    if not ids or not added:
        raise BadRequest("A prompt or a continuation is empty. Give each at least one token.", "continuations")
    return plan(model, Request(ids + added, max_tokens=0, score_from=len(ids), background=background))[0]
