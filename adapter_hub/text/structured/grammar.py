"""Structured output and tool calls, enforced token by token with llguidance."""

import json
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from adapter_hub.errors import GrammarFailed
from adapter_hub.text.chat import Chat, StructuredOutput
from adapter_hub.text.prompts import PromptFormat
from adapter_hub.text.replies import Demand, Start
from adapter_hub.text.structured.lark import LarkWriter
from adapter_hub.text.templates import Renderer
from adapter_hub.text.vocabulary import Vocabulary

_SURELY_SAFE = 4096  # characters, which cannot chain enough rules to overflow the stack
# These bound the work of one call: past them, the matcher fails. A row has an item for each of up to 1,024 tools.
_LIMITS = LLParserLimits(max_items_in_row=2000, step_max_items=50_000, step_lexer_fuel=200_000, verbose_errors=False)
_SLOW_MASK = 0.002  # CPU seconds
_CHECK_SECONDS = 2.0


@dataclass(frozen=True)
class _Alphabet:
    """A vocabulary as a cache key. It is equal by fingerprint, so a copy in another process hits that one's cache."""

    fingerprint: str
    end: int  # it stands for all of a model's end tokens, so that models with different ones share the rest
    vocabulary: Vocabulary = field(compare=False)


def _alphabet(vocabulary: Vocabulary, end_ids: Collection[int]) -> _Alphabet:
    end = vocabulary.added.get(vocabulary.named_tokens.get("eos_token", ""), min(end_ids, default=0))
    return _Alphabet(vocabulary.fingerprint, end, vocabulary)


@lru_cache(maxsize=8)
def _tokenizer(alphabet: _Alphabet) -> LLTokenizer:
    try:
        return LLTokenizer(alphabet.vocabulary.tokenizer.to_str(), eos_token=alphabet.end)
    except ValueError as error:
        raise GrammarFailed(
            f"Nothing can be enforced with this model's tokenizer ({str(error)[:200]}). Leave the constraint out."
        ) from error


def prepare(vocabulary: Vocabulary, end_ids: Collection[int]) -> None:
    """Builds llguidance's tokenizer ahead of any request, since that holds the GIL for a second or two."""
    with suppress(GrammarFailed):  # a request that needs a grammar will be told
        _tokenizer(_alphabet(vocabulary, end_ids))


def _consume_without_gil(matcher: LLMatcher, tokenizer: LLTokenizer, token: int) -> None:
    """Advances a matcher with the GIL released. llguidance does that only for two or more, so a spare goes along."""
    spare = LLMatcher(tokenizer, 'start: ""', log_level=0)
    LLExecutor(num_threads=1).consume_token_par([(matcher, token), (spare, token)])


class _Matcher:
    """One sequence's place in a grammar. Its slow calls free the GIL."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, end_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._end = tokenizer.eos_token
        self._is_slow = False  # a mask tries every token, so one token costs no more than the last mask did

    def allowed(self) -> bytes:
        began = time.thread_time()
        mask = bytearray(self._matcher.compute_bitmask())
        self._is_slow = time.thread_time() - began > _SLOW_MASK
        self.check()
        may_end = mask[self._end // 8] >> (self._end % 8) & 1
        for token in (self._end, *self._end_ids):
            bit = 1 << (token % 8)
            mask[token // 8] &= ~bit
            mask[token // 8] |= bit if may_end and token in self._end_ids else 0
        return bytes(mask)

    def advance(self, token: int) -> None:
        self._consume(self._end if token in self._end_ids else token)
        self.check()

    def _consume(self, token: int) -> None:
        if self._is_slow:
            _consume_without_gil(self._matcher, self._tokenizer, token)
        else:
            self._matcher.consume_token(token)

    def accepts(self, text: str) -> bool:
        """Whether `text` takes the matcher to an end of its grammar."""
        spent = 0.0
        for token in self._tokenizer.greedy_tokenize(text):
            began = time.perf_counter()
            self._consume(token)
            if self._matcher.is_error():
                return False
            self._is_slow = time.perf_counter() - began > _SLOW_MASK
            spent += (time.perf_counter() - began) * self._is_slow
            if spent > _CHECK_SECONDS:
                raise GrammarFailed("The grammar takes too long to check. Make it less ambiguous.")
        return self._matcher.is_accepting()

    def check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            raise GrammarFailed(f"The schema or grammar cannot be enforced: {reason}. Simplify that part of it.")


class Grammar:
    """A grammar that starts a matcher for each sequence. A copy in another process compiles again."""

    def __init__(self, source: str, alphabet: _Alphabet, end_ids: frozenset[int]) -> None:
        self._source = source
        self._alphabet = alphabet
        self._end_ids = end_ids
        self._compiled: tuple[LLMatcher, LLTokenizer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (self._source, self._alphabet, self._end_ids)

    def compile(self) -> None:
        if not self._compiled:
            tokenizer = _tokenizer(self._alphabet)
            self._compiled = LLMatcher(tokenizer, self._source, log_level=0, limits=_LIMITS), tokenizer

    def start(self) -> _Matcher:
        self.compile()
        assert self._compiled
        matcher, tokenizer = self._compiled
        return _Matcher(matcher.deep_copy(), tokenizer, self._end_ids)


@lru_cache(maxsize=16)
def _compiled(source: str, alphabet: _Alphabet, end_ids: frozenset[int], renderer: Renderer) -> Grammar:
    """Compiles a grammar. It is cached, since a request's prompts and an agent's turns share one."""
    if len(source) > _SURELY_SAFE and not renderer.survives(source):
        raise GrammarFailed(
            "The schema or grammar is too deep or too large to compile. Give it fewer optional properties, "
            "or shorter chains of rules or references."
        )
    grammar = Grammar(source, alphabet, end_ids)
    grammar.start().allowed()  # raises if it cannot be enforced
    return grammar


def grammar_for(form: PromptFormat, output: StructuredOutput | None, chat: Chat | None, start: Start) -> Grammar | None:
    """The grammar that a reply must keep to, or None if it is free. Without `chat`, `output` binds all of it."""
    tools = chat.callable_tools if chat else []
    is_narrowed = chat and tools and (chat.tool_choice == "required" or len(tools) < len(chat.tools))
    binds_functions = bool(output or is_narrowed or any(tool.strict for tool in tools))
    if not (binds_functions or any(tool.grammar for tool in tools)):
        return None
    if not form.end_tokens:
        raise GrammarFailed("Structured output needs an end token. Set the model's end_tokens.")
    alphabet = _alphabet(form.vocabulary, form.end_tokens)
    is_special = _tokenizer(alphabet).is_special_token
    added = form.vocabulary.added
    shown = (*(form.replies.markers if chat else ()), *form.own_tokens)
    tokens = {text: added[text] for text in shown if text in added and is_special(added[text])}
    lark = LarkWriter(tokens, binds_functions)
    rule = lark.structured(output) if output else None
    if chat:
        many_calls = chat.parallel_calls and not chat.forced_tool
        rule = form.replies.grammar(lark, Demand(start, rule, tools, chat.tool_choice == "required", many_calls))
    return _compiled(lark.finish(str(rule)), alphabet, frozenset(form.end_tokens), form.renderer)


def accepts(form: PromptFormat, output: StructuredOutput, text: str) -> bool:
    """Whether all of `text` is in `output`'s grammar. Blocks."""
    grammar = grammar_for(form, output, None, Start())
    assert grammar
    return grammar.start().accepts(text)


def accepts_input(form: PromptFormat, source: str, text: str) -> bool:
    """Whether `text` is in a custom tool's grammar. Blocks."""
    lark = LarkWriter({})
    whole = lark.finish(lark.quoted(source))
    grammar = _compiled(whole, _alphabet(form.vocabulary, form.end_tokens), frozenset(form.end_tokens), form.renderer)
    return grammar.start().accepts(json.dumps(text, ensure_ascii=False))
