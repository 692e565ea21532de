"""Multiple-choice prompts, and the arithmetic from option letters' logits to answers."""

import json
import math
import re
import string
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from adapter_hub.errors import AdapterRefused, BadRequest
from adapter_hub.text.vocabulary import Vocabulary

LETTERS = string.ascii_uppercase
DEFAULT_SYSTEM = "Read the evidence and answer the question. Reply with the letter of one option and nothing else."
_BARE_LABEL = re.compile(r"\(?([a-z]|\d+|(option|opt|choice)[ _-]?([a-z]|\d+))[).]?", re.I)
_NUMBERED_FROM = 8

QuestionType = Literal["choice", "noul", "score"]


class WideChoice(Struct, frozen=True):
    group: Annotated[int, Meta(ge=2, le=26)] = 25
    keep: Annotated[int, Meta(ge=1)] = 3
    residual: Annotated[float, Meta(ge=0, lt=1)] = 0.001


class DecisionConfig(Struct, frozen=True):
    letter_token_ids: list[int] | None = None
    temperature_by_type: dict[str, Annotated[float, Meta(gt=0)]] = {}
    wide_choice: WideChoice = WideChoice()


@dataclass(frozen=True)
class Question:
    type: QuestionType
    instructions: Any
    options: dict[str, Any]  # each id and its description


def letter_ids(vocabulary: Vocabulary) -> list[int]:
    encoded: list[Any] = [vocabulary.tokenizer.token_to_id(letter) for letter in LETTERS]
    if None in encoded:
        raise BadRequest("This model's tokenizer has no single token for each of A to Z, which decisions need.")
    return encoded


def read_decision_config(content: bytes | None, vocabulary: Vocabulary) -> DecisionConfig:
    try:
        config = msgspec.json.decode(content or b"{}", type=DecisionConfig)
    except msgspec.DecodeError as error:
        raise AdapterRefused(f"decision_config.json is not valid: {error}. Mend or remove it.") from error
    if config.wide_choice.keep >= config.wide_choice.group:
        raise AdapterRefused("decision_config.json: wide_choice.keep must be less than wide_choice.group.")
    if (ids := config.letter_token_ids) and ids != letter_ids(vocabulary)[: len(ids)]:
        raise AdapterRefused(
            "decision_config.json's letter_token_ids are not this tokenizer's ids for A, B, C and so on. "
            "Save the tokenizer used in training beside the adapter."
        )
    return config


def _numbered(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbered(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [_numbered(item) for item in value]
    if len(items) < _NUMBERED_FROM:
        return items
    return [{"_index": i, **(item if isinstance(item, dict) else {"value": item})} for i, item in enumerate(items)]


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def render_state(state: Any) -> str:
    return "(none)" if state in (None, "", [], {}) else as_text(_numbered(state))


def option_lines(question: Question) -> dict[str, str]:
    described = {key: as_text(description).strip() for key, description in question.options.items()}
    if question.type == "choice" and all(text and _BARE_LABEL.fullmatch(key) for key, text in described.items()):
        return described
    return {key: key if text.lower() in ("", key.lower()) else f"{key}: {text}" for key, text in described.items()}


def render_question(state: str, question: Question, lines: list[str]) -> str:
    options = "\n".join(f"{letter}) {line}" for letter, line in zip(LETTERS, lines, strict=False))
    return f"Evidence:\n{state}\n\nQuestion: {as_text(question.instructions)}\nOptions:\n{options}"


def softmax(logits: list[float], temperature: float) -> list[float]:
    weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
    return [weight / sum(weights) for weight in weights]


def split_evenly(keys: list[str], size: int) -> list[list[str]]:
    count = math.ceil(len(keys) / size)
    small, larger = divmod(len(keys), count)
    edges = [index * small + min(index, larger) for index in range(count + 1)]
    return [keys[edges[index] : edges[index + 1]] for index in range(count)]


def combine_rounds(first: dict[str, float], final: dict[str, float], residual: float) -> dict[str, float]:
    """Finalists share 1 - residual, and the rest share `residual` by their first-round probabilities."""
    rest = sum(probability for key, probability in first.items() if key not in final)
    if not rest:
        return {key: final.get(key, 0.0) for key in first}
    return {key: final[key] * (1 - residual) if key in final else residual * p / rest for key, p in first.items()}


def choice_confidence(p: list[float]) -> float:
    return 1.0 if len(p) == 1 else max(0.0, (len(p) * max(p) - 1) / (len(p) - 1))


def score_confidence(p: list[float]) -> float:
    likeliest, middle = p.index(max(p)), (len(p) - 1) / 2
    spread = sum(probability * abs(level - likeliest) for level, probability in enumerate(p))
    return max(0.0, 1 - spread / (sum(abs(level - middle) for level in range(len(p))) / len(p)))


def answer(question: Question, probabilities: dict[str, float]) -> dict[str, Any]:
    p = list(probabilities.values())
    if question.type == "noul":
        return {"type": "noul", "noul": p[0]}
    if question.type == "choice":
        best = max(probabilities, key=probabilities.__getitem__)
        return {
            "type": "choice",
            "choice": best,
            "confidence": choice_confidence(p),
            "probabilities": probabilities,
        }
    return {
        "type": "score",
        "score": sum(level * probability for level, probability in enumerate(p)),
        "confidence": score_confidence(p),
        "legend": question.options,
        "probabilities": probabilities,
    }
