"""What a request may demand of its reply's content."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class StructuredOutput:
    kind: Literal["json", "regex", "choice", "grammar"]
    spec: Any  # a JSON schema, a pattern, a list of strings, or the text of a Lark or GBNF grammar
    strict: bool = False  # refuse a schema's keyword that cannot be enforced, rather than skip it
    param: str | None = None  # the request's field, for refusals
