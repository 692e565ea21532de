"""A tokenizer, as the hub uses it: text to ids, and ids to exact bytes."""

import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from blake3 import blake3
from tokenizers import Tokenizer

from adapter_hub.errors import AdapterRefused
from adapter_hub.folders.gguf.names import is_gguf, locate

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
GAP = "\ufdd0"  # a noncharacter: Unicode keeps it for a program's own use
_ROLE_MARKER = re.compile(r"<[|｜].+[|｜]>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE = 1 << 15
_TOKENS_FROM_A_CUT = 32
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


class Vocabulary:
    """A tokenizer, with each token's bytes and which tokens are special."""

    def __init__(self, tokenizer: Tokenizer, named_tokens: dict[str, str]) -> None:
        tokenizer.no_truncation()  # trainers save their own padding and truncation into the file
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.named_tokens = named_tokens  # bos_token and the like, as templates see them
        self.size = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.added = {token.content: index for index, token in added.items()}
        self.controls = {
            text: index
            for text, index in self.added.items()
            if len(text) > 1 and (index in self.special_ids or _ROLE_MARKER.fullmatch(text))
        }
        self._bytes = {index: text.encode() for text, index in self.added.items()}
        decoder = str(tokenizer.decoder)
        self._is_byte_level = "ByteLevel" in decoder
        self.drops_first_space = "Strip" in decoder or "Metaspace" in decoder

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its caches, which other threads add to while it is pickled."""
        return Vocabulary, (self.tokenizer, self.named_tokens)

    @cached_property
    def fingerprint(self) -> str:
        return blake3(self.tokenizer.to_str().encode()).hexdigest()

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return pattern_of(self.controls)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call is the one that lets other threads run.
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        bos = self.named_tokens.get("bos_token")
        if add_special_tokens and bos and text.startswith(bos) and ids[:1] == ids[1:2]:
            return ids[1:]
        return ids

    def encode_around(self, text: str) -> list[int]:
        """Encodes the pieces between gaps apart, so that no token spans a gap."""
        first, *rest = text.split(GAP)
        anchor = next(iter(self.controls), "")  # after a control token, no leading space is made up
        pieces = self.tokenizer.encode_batch_fast([anchor + piece for piece in rest], add_special_tokens=False)
        return self.encode(first) + [token for piece in pieces for token in piece.ids[1:]]

    def fewest_tokens(self, text: str, enough: int) -> int:
        """A lower bound on the tokens in `text`. It stops counting once that is over `enough`."""
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            count += max(0, len(self.encode_around(text[start : start + _SLICE])) - _TOKENS_FROM_A_CUT)
            if count > enough:
                break
        return count

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            piece = self.tokenizer.id_to_token(token) or ""
            if self._is_byte_level and all(character in _BYTE_OF for character in piece):
                self._bytes[token] = bytes(_BYTE_OF[character] for character in piece)
            elif single := _BYTE_TOKEN.fullmatch(piece):
                self._bytes[token] = bytes.fromhex(single[1])
            else:
                self._bytes[token] = piece.replace("▁", " ").encode()
        return self._bytes[token]

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")

    def decode(self, tokens: Iterable[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)


def load_pretrained(source: str, model_config: Mapping[str, Any] | None = None) -> tuple[Vocabulary, Any]:
    """A vocabulary, and transformers' tokenizer. `model_config` stands in for a config.json that `source` lacks."""
    from transformers import AutoTokenizer, PreTrainedConfig

    if is_gguf(source):
        from adapter_hub.folders.gguf.file import GgufFile
        from adapter_hub.folders.gguf.tokenizer import read_tokenizer

        loaded = read_tokenizer(GgufFile(locate(source)))
    else:
        config = PreTrainedConfig(**model_config) if model_config else None
        loaded = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
    named = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    vocabulary = Vocabulary(loaded.backend_tokenizer, named)
    if vocabulary.size <= len(vocabulary.added):  # without its files, Qwen's loads all the same, and drops all text
        raise ValueError("its vocabulary is missing")
    return vocabulary, loaded


def load_vocabulary(files: Mapping[str, bytes], model_config: Mapping[str, Any] | None = None) -> Vocabulary:
    config = json.loads(files.get("tokenizer_config.json", b"{}"))
    # These name code to import or other files to open, and an adapter is only data.
    config = {key: value for key, value in config.items() if key != "auto_map" and not re.search("_files?$", key)}
    config.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & set(TOKENIZER_FILES):
            Path(folder, name).write_bytes(files[name])
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        try:
            vocabulary = load_pretrained(folder, model_config)[0]
            vocabulary.encode("a" * 64 + " The 12 quick foxes!\n")
        except BaseException as error:  # a panic in Rust is not an Exception
            raise AdapterRefused(
                f"The adapter's tokenizer cannot be loaded ({str(error)[:200]}). "
                "Save it again with tokenizer.save_pretrained, or remove its files to use the base's."
            ) from error
    return vocabulary


def named_tokens_in(files: Mapping[str, bytes]) -> dict[str, str]:
    """bos_token and the like, straight from a tokenizer's config files."""
    named = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in json.loads(files.get(name, b"{}")).items():
            token = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(token, str):
                named[key] = token
    return named
