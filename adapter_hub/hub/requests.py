"""One request for every dialect, and the jobs that it becomes."""

import dataclasses
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.core.models import SamplingOptions
from adapter_hub.errors import BadRequest, ContextExceeded, LimitExceeded
from adapter_hub.hub.models import Model
from adapter_hub.settings import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS
from adapter_hub.text.chat import Chat
from adapter_hub.text.constraints import StructuredOutput
from adapter_hub.text.grammar import grammar_for
from adapter_hub.text.prompts import Prompt
from adapter_hub.text.replies import HarmonyParser, ReplyParser, TagParser

_LONGEST_TOKEN = 256  # characters; a text longer than this times the context is not worth tokenizing

RawPrompt = str | list[int]


@dataclass(frozen=True)
class Request:
    prompt: Chat | RawPrompt
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    max_tokens: int | None = None
    n: int = 1
    seed: int | None = None
    stop: Sequence[str] | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    top_logprobs: int | None = None
    watch_ids: Sequence[int] = ()
    score_from: int | None = None
    use_cache: bool = True
    background: bool = False
    structured_output: StructuredOutput | None = None
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    skip_special_tokens: bool | None = None  # None hides the base's special tokens, and shows an adapter's own
    include_stop: bool = False  # keep the stop string or stop token in the text
    temperature_last: bool | None = None  # None follows the model's setting


@dataclass(frozen=True)
class Plan:
    """One choice of a reply: its job, and how to read its tokens."""

    model: Model
    job: Job
    stop: Sequence[str]
    parser: Callable[[], ReplyParser]
    is_chat: bool
    one_call: bool
    is_repeat: bool  # a further sample of the prompt before it
    is_counted: bool = True  # in the metrics

    @property
    def most_logprobs(self) -> int:
        positions = self.job.max_tokens + (len(self.job.prompt) if self.job.score_from else 0)
        return min(self.job.top_logprobs or 0, self.model.writes) * positions


def _too_long(model: Model, size: str) -> ContextExceeded:
    return ContextExceeded(
        f"The prompt has {size}, and the context of {model.base.backend.info.context} tokens must hold it and the "
        "reply. Shorten it, or restart the hub with a larger --max-seq.",
        "messages",
    )


def check_text_length(model: Model, characters: int) -> None:
    if characters > model.base.backend.info.context * _LONGEST_TOKEN:
        raise _too_long(model, f"{characters} characters")


def check_ids(ids: Sequence[int], limit: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < limit:
        wrong = next(token for token in ids if not 0 <= token < limit)
        raise BadRequest(f"{param} has the token id {wrong}, and this model's run from 0 to {limit - 1}.", param)


def render(model: Model, chat: Chat) -> Prompt:
    check_text_length(model, sum(len(message.content) for message in chat.messages))
    return model.text.format.render(chat, model.settings)


def encode(model: Model, prompt: RawPrompt, add_special_tokens: bool = True) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    check_text_length(model, len(prompt))
    return model.text.format.vocabulary.encode(prompt, add_special_tokens)


def _room(model: Model, ids: list[int], request: Request) -> int:
    if not ids:
        raise BadRequest("The prompt is empty. Give it at least one token.", "prompt")
    check_ids(ids, model.reads, "prompt")
    room = model.base.backend.info.context - len(ids)
    wanted = next(limit for limit in (request.max_tokens, model.settings.max_tokens, max(room, 1)) if limit is not None)
    if room < (0 if wanted == 0 else 1):
        raise _too_long(model, f"{len(ids)} tokens")
    return min(wanted, room)


def _check_limits(model: Model, request: Request, stop: Sequence[str]) -> None:
    if request.n > MAX_CHOICES:
        raise LimitExceeded(f"n is over the limit of {MAX_CHOICES}. Send several requests.", "n")
    if len(stop) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stop):
        raise LimitExceeded(f"stop is over the limit of {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.", "stop")
    check_ids(list(request.logit_bias), model.writes, "logit_bias")


def plan(model: Model, request: Request) -> list[Plan]:
    """Refuses whatever can never run. Renders and tokenizes, so call it off the event loop."""
    form, settings = model.text.format, model.settings
    end_ids = frozenset() if request.ignore_eos else frozenset(form.end_tokens)
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    grammar = None
    parser: Callable[[], ReplyParser] = ReplyParser
    if isinstance(request.prompt, Chat):
        prompt, tools = render(model, request.prompt), request.prompt.callable_tools
        ids, style = prompt.ids, form.traits.call_style if form.traits else "tagged"
        grammar = grammar_for(request.prompt, form.vocabulary, end_ids, prompt.opening, style)
        if style == "harmony":
            parser = functools.partial(HarmonyParser, prompt.opening, bool(tools), settings.strip)
        else:
            parser = functools.partial(TagParser, prompt.opening, style, tools, settings.strip)
    else:
        ids = encode(model, request.prompt)

    max_tokens = _room(model, ids, request)
    stop = [text for text in (settings.stop if request.stop is None else request.stop) if text]
    _check_limits(model, request, stop)
    if request.score_from:
        check_ids(ids[request.score_from :], model.writes, "prompt")
    chosen = model.sampling_defaults | request.sampling.chosen()
    seed = random.getrandbits(64) if request.seed is None else request.seed
    job = Job(
        prompt=ids,
        max_tokens=max_tokens,
        adapter=model.adapter,
        end_ids=end_ids,
        vocab_limit=min(form.vocabulary.size, model.reads),
        top_logprobs=request.top_logprobs,
        watch_ids=request.watch_ids,
        score_from=request.score_from,
        grammar=grammar,
        use_cache=request.use_cache,
        background=request.background,
    )
    samplings = [Sampling(**chosen, logit_bias=request.logit_bias, seed=seed + (i << 64)) for i in range(request.n)]
    one_call = bool(chat and not chat.parallel_calls and not grammar)
    return [
        Plan(model, dataclasses.replace(job, sampling=sampling), stop, parser, bool(chat), one_call, index > 0)
        for index, sampling in enumerate(samplings)
    ]
