"""What every dialect's replies share: errors, event streams, usage and the name of what ran."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import msgspec
from litestar import Response
from litestar.response import Stream

from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.core.jobs import Token
from adapter_hub.errors import HubError
from adapter_hub.hub.models import Model
from adapter_hub.hub.reply import Reply

Json = dict[str, Any]
Answer = Response[Any]
DONE = b"data: [DONE]\n\n"
LLAMA_PATHS = ("/completion", "/tokenize", "/detokenize", "/props", "/apply-template")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_IMPOSSIBLE = -9999.0  # JSON has no minus infinity

log = logging.getLogger(__name__)


def unexpected(error: Exception) -> HubError:
    if isinstance(error, HubError):
        return error
    log.error("A request failed", exc_info=error)
    return HubError(f"The hub failed unexpectedly ({type(error).__name__}). The server's log has the details.")


def error_reply(path: str, error: HubError) -> tuple[int, Json]:
    """The status and body, in the shape of the dialect that owns the path."""
    status = error.status
    if path == "/v1/systemone":
        location = ["body", *(error.param.split(".") if error.param else [])]
        detail = [{"loc": location, "msg": error.message, "type": error.code}]
        return 422 if status == 400 else status, {"error": error.message, "detail": detail}
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = status if path in LLAMA_PATHS else error.code
    return status, {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def event(data: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + msgspec.json.encode(data) + b"\n\n"


def stream(
    request: Incoming, events: AsyncIterator[bytes], on_error: Callable[[HubError], bytes] | None = None
) -> Answer:
    async def guarded() -> AsyncIterator[bytes]:
        try:
            async for sent in events:
                yield sent
        except Exception as caught:
            error = unexpected(caught)
            request.state.log["error"] = error.code
            yield on_error(error) if on_error else event(error_reply(request.scope["path"], error)[1])

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return Stream(guarded(), media_type="text/event-stream", headers=headers)


async def choose_model(request: Incoming, reference: str | None) -> Model:
    model = await hub_of(request).models.resolve(reference)
    request.state.log["model"] = model.reference
    request.state.headers["x-adapter-hub-model"] = model.reference.encode("ascii", "replace").decode()
    if model.digest:
        request.state.headers["x-adapter-hub-digest"] = model.digest
    return model


def identity(model: Model) -> Json:
    version = model.version
    adapter = version and {"name": version.name, "version": version.version, "digest": version.digest}
    return {"model": model.name, "adapter": adapter}


def usage(replies: Sequence[Reply]) -> Json:
    prompts = [reply for reply in replies if not reply.plan.is_repeat]
    prompt_tokens = sum(len(reply.plan.job.prompt) for reply in prompts)
    completion_tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached for reply in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in replies)},
    }


def timings(replies: Sequence[Reply]) -> Json:
    """llama-server's. Time spent in the queue is in neither phase."""
    counted = usage(replies)
    cached = counted["prompt_tokens_details"]["cached_tokens"]
    began = min(reply.submitted + reply.queued for reply in replies)
    first, last = min(r.first_token_at for r in replies), max(r.last_token_at for r in replies)
    phases = {
        "prompt": (counted["prompt_tokens"] - cached, first - began),
        "predicted": (counted["completion_tokens"], last - first),
    }
    result: Json = {"cache_n": cached}
    for phase, (count, seconds) in phases.items():
        result[f"{phase}_n"], result[f"{phase}_ms"] = count, max(0.0, seconds) * 1000
        result[f"{phase}_per_token_ms"] = result[f"{phase}_ms"] / count if count else 0.0
        result[f"{phase}_per_second"] = count / seconds if seconds > 0 else 0.0
    return result


def finite(logprob: float) -> float:
    return max(logprob, _IMPOSSIBLE)


def token_logprobs(model: Model, token: Token, with_ids: bool = False) -> Json:
    vocabulary = model.text.format.vocabulary

    def entry(token_id: int, logprob: float) -> Json:
        spelled = {"token": vocabulary.text_of(token_id), "bytes": list(vocabulary.bytes_of(token_id))}
        return ({"id": token_id} if with_ids else {}) | spelled | {"logprob": finite(logprob)}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top]}


def shown_logprobs(reply: Reply, tokens: Sequence[Token]) -> list[Json]:
    """OpenAI lists the tokens of the text, which the end token is not part of."""
    return [token_logprobs(reply.model, token) for token in tokens if token.id not in reply.plan.job.end_ids]
