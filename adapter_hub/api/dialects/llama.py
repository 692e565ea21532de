"""llama-server's own routes."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from litestar import Response, get, post
from msgspec import Meta, Struct

from adapter_hub import __version__
from adapter_hub.api.dialects.completions import WirePrompt, split_prompts
from adapter_hub.api.dialects.sampling import UNSUPPORTED, Alternatives, CompletionFields
from adapter_hub.api.http import wire
from adapter_hub.api.http.bodies import read_body
from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.hub.generation import Generation
from adapter_hub.hub.models import Model
from adapter_hub.hub.reply import Delta
from adapter_hub.hub.requests import RawPrompt, check_ids, encode


class LlamaBody(CompletionFields, kw_only=True):
    prompt: WirePrompt
    temperature: Annotated[float, Meta(le=100)] | None = None  # below 0 is greedy
    n_probs: Alternatives = 0
    return_tokens: bool = False


class TokenizeBody(Struct):
    content: str = ""
    model: str | None = None
    add_special: bool = False
    with_pieces: bool = False


class DetokenizeBody(Struct):
    tokens: list[int] = []
    model: str | None = None


def _prompts(model: Model, prompt: WirePrompt) -> list[RawPrompt]:
    """A list with any id in it is one prompt, which gets a BOS only if it starts with text."""
    if isinstance(prompt, str) or not any(isinstance(part, int) for part in prompt):
        return split_prompts(prompt)
    parts = [[part] if isinstance(part, int) else encode(model, part, at == 0) for at, part in enumerate(prompt)]
    return [[token for part in parts for token in part]]


def _result(delta: Delta, body: LlamaBody) -> Json:
    reply = delta.reply
    result: Json = {
        "index": reply.index,
        "content": "".join(piece.text for piece in delta.pieces),
        "tokens": [token.id for token in delta.tokens] if body.return_tokens or body.stream else [],
        "stop": bool(delta.finish),
        "tokens_predicted": len(reply.tokens),
        "tokens_evaluated": len(reply.plan.job.prompt),
    }
    if body.n_probs:
        result["completion_probabilities"] = [wire.token_logprobs(reply.model, t, with_ids=True) for t in delta.tokens]
    if delta.finish:
        result |= wire.identity(reply.model) | {
            "stop_type": "limit" if delta.finish == "length" else "word" if reply.stop_string else "eos",
            "stopping_word": reply.stop_string or "",
            "tokens_cached": reply.cached,
            "truncated": False,
            "timings": wire.timings([reply]),
        }
    return result


async def _events(generation: Generation, body: LlamaBody) -> AsyncIterator[bytes]:
    async for delta in generation.deltas():
        yield wire.event(_result(delta, body))


@post("/completion", status_code=200, opt={"body": LlamaBody})
async def completion(request: Incoming) -> Answer:
    """llama-server's completion, with raw log-probabilities up to the whole vocabulary."""
    body = await read_body(request, LlamaBody, UNSUPPORTED)
    if body.temperature is not None:
        body.temperature = max(body.temperature, 0.0)
    model = await wire.choose_model(request, body.model)
    prompts = await asyncio.to_thread(_prompts, model, body.prompt)
    requests = [body.request(prompt, top_logprobs=body.n_probs or None) for prompt in prompts]
    generation = await hub_of(request).generate(model, *requests)
    if body.stream:
        return wire.stream(request, _events(generation, body))
    replies = await generation.wait()
    results = await asyncio.to_thread(lambda: [_result(reply.as_delta(), body) for reply in replies])
    return Response(results[0] if len(results) == 1 else results)


@post("/tokenize", status_code=200, opt={"body": TokenizeBody})
async def tokenize(request: Incoming) -> Json:
    """Text to token ids, with the model's own tokenizer."""
    body = await read_body(request, TokenizeBody, {"parse_special": (True,)})
    model = await wire.choose_model(request, body.model)
    ids = await asyncio.to_thread(encode, model, body.content, body.add_special)
    vocabulary = model.text.format.vocabulary

    def piece(token: int) -> Json:
        raw, text = vocabulary.bytes_of(token), vocabulary.text_of(token)
        return {"id": token, "piece": text if text.encode() == raw else list(raw)}

    return wire.identity(model) | {"tokens": [piece(token) for token in ids] if body.with_pieces else ids}


@post("/detokenize", status_code=200, opt={"body": DetokenizeBody})
async def detokenize(request: Incoming) -> Json:
    """Token ids to text."""
    body = await read_body(request, DetokenizeBody)
    model = await wire.choose_model(request, body.model)
    vocabulary = model.text.format.vocabulary
    check_ids(body.tokens, vocabulary.size, "tokens")
    return wire.identity(model) | {"content": await asyncio.to_thread(vocabulary.decode, body.tokens)}


@get("/props")
async def props(request: Incoming) -> Json:
    """The context length, template and defaults of the default model, or of `?model=`."""
    model = await wire.choose_model(request, request.query_params.get("model"))
    info, form = model.base.backend.info, model.text.format
    return wire.identity(model) | {
        "default_generation_settings": {"n_ctx": info.context, "params": model.sampling_defaults},
        "total_slots": hub_of(request).settings.max_batch,
        "model_alias": model.name,
        "model_path": model.base.name,
        "chat_template": form.templates.get("default", ""),
        "bos_token": form.named_tokens.get("bos_token", ""),
        "eos_token": form.named_tokens.get("eos_token", ""),
        "modalities": {"vision": False, "audio": False},
        "build_info": f"adapter-hub {__version__}",
    }


ROUTES = (completion, tokenize, detokenize, props)
