"""OpenAI's text completions."""

from collections import defaultdict

from litestar import Response, post

from adapter_hub.api.dialects.chat import envelope, stream_choices
from adapter_hub.api.dialects.sampling import UNSUPPORTED, Alternatives, CompletionFields
from adapter_hub.api.http import wire
from adapter_hub.api.http.bodies import read_body
from adapter_hub.api.http.service import Incoming, hub_of
from adapter_hub.api.http.wire import Answer, Json
from adapter_hub.core.jobs import Token
from adapter_hub.errors import BadRequest, LimitExceeded
from adapter_hub.hub.reply import Delta
from adapter_hub.hub.requests import RawPrompt
from adapter_hub.settings import MAX_PROMPTS

WirePrompt = str | list[str | int | list[int]]
_DEFAULT_TOKENS = 16  # OpenAI's


class CompletionBody(CompletionFields, kw_only=True):
    prompt: WirePrompt
    echo: bool = False
    logprobs: Alternatives | None = None


def split_prompts(prompt: WirePrompt) -> list[RawPrompt]:
    if isinstance(prompt, str):
        return [prompt]
    ids = [part for part in prompt if isinstance(part, int)]
    if len(ids) == len(prompt):
        return [ids]
    if ids:
        raise BadRequest("prompt mixes token ids with other things. Give text, ids, or a list of either.", "prompt")
    if len(prompt) > MAX_PROMPTS:
        raise LimitExceeded(f"prompt is over the limit of {MAX_PROMPTS} prompts. Send several requests.", "prompt")
    return [part for part in prompt if not isinstance(part, int)]


class _Choices:
    def __init__(self, body: CompletionBody, prompts: list[RawPrompt]) -> None:
        self._body, self._prompts = body, prompts
        self._offsets: dict[int, int] = defaultdict(int)

    def of(self, delta: Delta) -> list[Json]:
        reply, body = delta.reply, self._body
        vocabulary = reply.model.text.format.vocabulary
        text = "".join(piece.text for piece in delta.pieces)
        tokens: list[Token] = delta.tokens
        unscored = None  # nothing comes before a prompt's first token to predict it
        if delta.is_first:
            prompt = self._prompts[reply.index // body.n]
            spelled = prompt if isinstance(prompt, str) else vocabulary.decode(prompt)
            self._offsets[reply.index] = 0 if body.echo else len(spelled)
            if body.echo:
                unscored = Token(reply.plan.job.prompt[0])
                text, tokens = spelled + text, [unscored, *reply.scores, *tokens]
        logprobs: Json | None = None
        if body.logprobs is not None:
            logprobs = {name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}
            for token in tokens:
                # Bytes that are not text alone all read as U+FFFD; the likeliest of them keeps the key.
                ranked = sorted([*token.top, (token.id, token.logprob)], key=lambda pair: pair[1])
                top = {vocabulary.text_of(other): wire.finite(logprob) for other, logprob in ranked}
                logprobs["tokens"].append(vocabulary.text_of(token.id))
                logprobs["token_logprobs"].append(None if token is unscored else wire.finite(token.logprob))
                logprobs["top_logprobs"].append(None if token is unscored else dict(reversed(top.items())))
                logprobs["text_offset"].append(self._offsets[reply.index])
                self._offsets[reply.index] += len(logprobs["tokens"][-1])
        if not (text or logprobs or delta.finish):
            return []
        return [{"index": reply.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}]


@post("/v1/completions", status_code=200, opt={"body": CompletionBody})
async def completions(request: Incoming) -> Answer:
    """Continue text or token ids, with no template. With `echo` and `logprobs`, score the prompt."""
    body = await read_body(request, CompletionBody, UNSUPPORTED)
    model = await wire.choose_model(request, body.model)
    prompts = split_prompts(body.prompt)
    unlimited = body.max_tokens is None and body.n_predict is None and model.settings.max_tokens is None
    options = {
        "top_logprobs": body.logprobs,
        "score_from": 1 if body.echo and body.logprobs is not None else None,
    }
    requests = [body.request(prompt, _DEFAULT_TOKENS if unlimited else None, **options) for prompt in prompts]
    generation = await hub_of(request).generate(model, *requests)
    head, choices = envelope("cmpl", "text_completion", model), _Choices(body, prompts)
    if body.stream:
        return wire.stream(request, stream_choices(head, generation, choices.of, body.wants_usage))
    replies = await generation.wait()
    whole = [choice for reply in replies for choice in choices.of(reply.as_delta())]
    return Response(head | {"choices": whole, "usage": wire.usage(replies), "timings": wire.timings(replies)})


ROUTES = (completions,)
