"""JSON schemas and tool calls, enforced token by token with llguidance."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from adapter_hub.errors import GrammarFailed, LimitExceeded
from adapter_hub.settings import MAX_SCHEMA_BYTES
from adapter_hub.text.chat import Chat, Tool
from adapter_hub.text.prompts import Opening
from adapter_hub.text.replies import CALL, END_CALL, END_THINK, THINK
from adapter_hub.text.traits import CallStyle
from adapter_hub.text.vocabulary import Vocabulary

# Room to indent, but not to fill the reply with white space.
_JSON_OPTIONS = {"whitespace_pattern": r"( |\n[ \t]{0,24})", "coerce_one_of": True}


@dataclass(frozen=True, eq=False)
class _Alphabet:
    """Equal by fingerprint, so that a copy sent to another process finds that process's cache."""

    vocabulary: Vocabulary
    end_ids: tuple[int, ...]

    def __hash__(self) -> int:
        return hash((self.vocabulary.fingerprint, self.end_ids))

    def __eq__(self, other: object) -> bool:
        return hash(self) == hash(other)


@lru_cache(maxsize=8)
def _tokenizer(alphabet: _Alphabet) -> LLTokenizer:
    return LLTokenizer(alphabet.vocabulary.tokenizer.to_str(), eos_token=list(alphabet.end_ids))


class _Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self.check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split("\n")[:1])[:300]
            raise GrammarFailed(f"The schema cannot be enforced: {reason}. Simplify that part of it.")


class Grammar:
    """Compiled where it is made. Only a copy in another process compiles again."""

    def __init__(self, lark: str, alphabet: _Alphabet) -> None:
        self._lark, self._alphabet = lark, alphabet
        self._compiled = LLMatcher(_tokenizer(alphabet), LLMatcher.grammar_from_lark(lark), log_level=0)
        self.start().allowed()

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (self._lark, self._alphabet)

    def start(self) -> _Matcher:
        return _Matcher(self._compiled.deep_copy())


class _Writer:
    """Writes one reply's grammar in llguidance's Lark."""

    def __init__(self, alphabet: _Alphabet) -> None:
        self._added, self._tokenizer = alphabet.vocabulary.added, _tokenizer(alphabet)
        self.rules = [r"TEXT: /(?s:.*)/", r"GAP: /[ \n]{0,2}/"]

    def rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"rule{len(self.rules)}{attributes}: {body}")
        return f"rule{len(self.rules) - 1}"

    def is_token(self, marker: str) -> bool:
        return marker in self._added and self._tokenizer.is_special_token(self._added[marker])

    def mark(self, marker: str) -> str:
        return f"<[{self._added[marker]}]>" if self.is_token(marker) else json.dumps(marker)

    def text_until(self, marker: str) -> str:
        return (
            f"TEXT {self.mark(marker)}" if self.is_token(marker) else self.rule(f"TEXT {json.dumps(marker)}", "[lazy]")
        )

    def value(self, schema: dict[str, Any]) -> str:
        if len(encoded := json.dumps(schema | {"x-guidance": _JSON_OPTIONS})) > MAX_SCHEMA_BYTES:
            raise LimitExceeded(f"A schema is over the limit of {MAX_SCHEMA_BYTES >> 10} KiB. Shorten it.")
        return self.rule(f"%json {encoded}")

    def one_of_calls(self, tools: list[Tool], head: str, tail: str) -> str:
        """`head` has NAME where the function's name goes."""
        calls = [
            f"{head.replace('NAME', t.name)} {self.value({'type': 'object'} | t.parameters)} {tail}" for t in tools
        ]
        return self.rule(" | ".join(calls))


def _harmony(w: _Writer, chat: Chat, opening: Opening) -> str:
    channel, message = w.mark("<|channel|>"), w.mark("<|message|>")
    content = w.value(chat.schema) if chat.schema is not None else "TEXT"
    if opening == "content":
        return content
    answers = [] if chat.tool_choice == "required" else [f'{channel} "final" {message} {content}']
    if tools := chat.callable_tools:
        head = f'{channel} "commentary to=functions.NAME " {w.mark("<|constrain|>")} "json" {message}'
        answers.append(w.one_of_calls(tools, head, ""))
    reasoning = f'{channel} "analysis" {message} {w.text_until("<|end|>")} {w.mark("<|start|>")} "assistant"'
    return f"({reasoning})? ({' | '.join(answers)})"


def _tags(w: _Writer, chat: Chat, opening: Opening, style: CallStyle) -> str:
    free_text = chat.schema is None and chat.tool_choice != "required"
    answers = [w.value(chat.schema)] if chat.schema is not None and chat.tool_choice != "required" else []
    if (tools := chat.callable_tools) and style == "bare":
        answers.append(w.one_of_calls(tools, json.dumps('{"name": "NAME", "parameters": '), '"}"'))
        answers += [r"/[^{\s](?s:.*)/"] * free_text
    elif tools:
        head = json.dumps('\n{"name": "NAME", "arguments": ')
        call = w.one_of_calls(tools, head, rf'"}}\n" {w.mark(END_CALL)}')
        more = rf'("\n" {w.mark(CALL)} {call})*' if chat.parallel_calls and not chat.forced_tool else ""
        answers.append(f"{w.text_until(CALL) if free_text else w.mark(CALL)} {call} {more}")
        answers += ["TEXT"] * free_text
    answer = w.rule(" | ".join(answers))
    after_reasoning = f"{w.text_until(END_THINK)} GAP {answer}"
    if opening == "reasoning":
        return after_reasoning
    return f"{w.mark(THINK)} {after_reasoning} | {answer}" if opening == "free" else answer


def grammar_for(
    chat: Chat, vocabulary: Vocabulary, end_ids: frozenset[int], opening: Opening, style: CallStyle
) -> Grammar | None:
    strict = any(tool.definition.get("strict") for tool in chat.callable_tools)
    if chat.schema is None and chat.tool_choice != "required" and not strict:
        return None
    if not end_ids:
        raise GrammarFailed("Structured output needs an end token: drop ignore_eos, or set the model's end_tokens.")
    alphabet = _Alphabet(vocabulary, tuple(sorted(end_ids)))
    writer = _Writer(alphabet)
    start = _harmony(writer, chat, opening) if style == "harmony" else _tags(writer, chat, opening, style)
    return Grammar("\n".join([f"start: {start}", *writer.rules]), alphabet)
