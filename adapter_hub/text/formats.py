"""Puts a prompt format together from the base's tokenizer, an adapter's files and the settings."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from adapter_hub.core.models import ModelSettings, SamplingOptions
from adapter_hub.errors import AdapterRefused, BadRequest
from adapter_hub.text.decisions import DecisionConfig, read_decision_config
from adapter_hub.text.prompts import PromptFormat
from adapter_hub.text.templates import Renderer, find_templates
from adapter_hub.text.traits import find_traits
from adapter_hub.text.vocabulary import (
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Vocabulary,
    load_pretrained,
    load_vocabulary,
    named_tokens_in,
)

T = TypeVar("T")
_TOKENIZERS = 16
_FORMATS = 256


class _Recent(Generic[T]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Hashable, item: T) -> list[T]:
        """Returns what had to go."""
        with self._lock:
            self._items[key] = item
            return [self._items.popitem(last=False)[1] for _ in range(len(self._items) - self._size)]

    def discard(self, unwanted: Callable[[T], bool]) -> None:
        with self._lock:
            self._items = OrderedDict((key, item) for key, item in self._items.items() if not unwanted(item))


@dataclass(frozen=True)
class ModelText:
    format: PromptFormat
    sampling: SamplingOptions  # from the adapter's generation_config.json
    decisions: DecisionConfig


def _sampling_defaults(config: dict[str, Any]) -> SamplingOptions:
    try:
        return msgspec.convert(
            config | ({"temperature": 0} if config.get("do_sample") is False else {}), SamplingOptions
        )
    except msgspec.ValidationError as error:
        raise AdapterRefused(f"generation_config.json is not valid: {error}. Mend or remove it.") from error


class Formats:
    """The formats of one base and its adapters. Equal files are loaded once, whichever adapters bring them."""

    def __init__(
        self, base: str, end_ids: tuple[int, ...], base_files: Mapping[str, bytes], renderer: Renderer
    ) -> None:
        self.vocabulary, template = load_pretrained(base)
        self._templates: dict[str, str] = {"default": template} if isinstance(template, str) else template or {}
        self._end_ids, self._base_files, self._renderer = end_ids, base_files, renderer
        self._vocabularies: _Recent[Vocabulary] = _Recent(_TOKENIZERS)
        self._formats: _Recent[ModelText] = _Recent(_FORMATS)
        self._loading = threading.Lock()

    @staticmethod
    def _key(blobs: Mapping[str, str], settings: ModelSettings) -> Hashable:
        return tuple(sorted(blobs.items())), settings.chat_template, tuple(settings.end_tokens)

    def cached(self, blobs: Mapping[str, str], settings: ModelSettings) -> ModelText | None:
        return self._formats.get(self._key(blobs, settings))

    def load(self, blobs: Mapping[str, str], read: Callable[[str], bytes], settings: ModelSettings) -> ModelText:
        """`blobs` are the digests of the adapter's format files, by name. Blocks."""
        with self._loading:
            if not (text := self.cached(blobs, settings)):
                text = self._build(blobs, {name: read(name) for name in blobs}, settings)
                self._formats.put(self._key(blobs, settings), text)
            return text

    def _own_vocabulary(self, blobs: Mapping[str, str], files: dict[str, bytes]) -> Vocabulary:
        config = json.loads(files.get("tokenizer_config.json", b"{}")) | {"chat_template": None}
        key = json.dumps([config, [blobs.get(name) for name in TOKENIZER_FILES if name != "tokenizer_config.json"]])
        if not (vocabulary := self._vocabularies.get(key)):
            vocabulary = load_vocabulary(files)
            for dropped in self._vocabularies.put(key, vocabulary):
                self._formats.discard(lambda text: text.format.vocabulary is dropped)  # noqa: B023
        return vocabulary

    def _build(self, blobs: Mapping[str, str], files: dict[str, bytes], settings: ModelSettings) -> ModelText:
        has_own = any(name in files for name in VOCABULARY_FILES)
        vocabulary = self._own_vocabulary(blobs, files) if has_own else self.vocabulary
        named = vocabulary.named_tokens | ({} if has_own else named_tokens_in(files))
        choices = {
            "settings": {"default": settings.chat_template} if settings.chat_template else {},
            "adapter": find_templates(files),
            "base": self._templates,
        }
        template_from = next((origin for origin, found in choices.items() if found), None)
        templates = choices[template_from or "base"]
        traits = find_traits(self._renderer, templates, named) if templates else None
        generation = json.loads(files.get("generation_config.json", b"{}"))
        own_ids = generation.get("eos_token_id")
        own_ids = [i for i in (own_ids if isinstance(own_ids, list) else [own_ids]) if type(i) is int]
        turn_end = traits and vocabulary.control_pattern.match(traits.after_answer.lstrip())
        spelled: dict[str, list[Any]] = {
            "base": [self.vocabulary.text_of(token) for token in self._end_ids if token < self.vocabulary.size]
            + [self.vocabulary.named_tokens.get("eos_token")],
            "adapter": [named.get("eos_token")] + [vocabulary.text_of(i) for i in own_ids if 0 <= i < vocabulary.size],
            "template": [
                turn_end and turn_end[0],
                "<|call|>" if traits and traits.call_style == "harmony" else None,
            ],
            "settings": settings.end_tokens,
        }
        end_tokens: dict[int, str] = {}
        for origin, texts in spelled.items():
            for text in filter(None, texts):
                if len(ids := vocabulary.encode(text)) == 1:
                    end_tokens.setdefault(ids[0], origin)
                elif origin == "settings":
                    raise BadRequest(f"The end token {text!r} is not one token. Put it in `stop`.", "end_tokens")
        tokenizer_from = "adapter" if has_own else "base"
        return ModelText(
            PromptFormat(
                vocabulary, named, templates, traits, end_tokens, tokenizer_from, template_from, self._renderer
            ),
            _sampling_defaults(generation),
            read_decision_config({**self._base_files, **files}.get("decision_config.json"), vocabulary),
        )
