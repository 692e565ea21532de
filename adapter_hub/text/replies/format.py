"""What the rest of `text` asks of a reply format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from adapter_hub.text.chat import Message, Tool
from adapter_hub.text.lark import LarkWriter
from adapter_hub.text.replies.parser import Call, Opening, ReplyParser, Start


@dataclass(frozen=True)
class Demand:
    """What a grammar must hold a reply to."""

    start: Start
    content: str | None  # a Lark rule, or None for any text
    tools: list[Tool]
    must_call: bool
    many_calls: bool


class ReplyFormat(ABC):
    markers: tuple[str, ...]  # the parser must see these, even where they are special tokens
    end_markers: tuple[str, ...] = ()  # they end a turn that has calls
    has_channels = False  # an answer begins only after a header that the model writes
    knows_reasoning = True  # the template or the vocabulary has the markers for it

    @abstractmethod
    def skip_reasoning(self, prompt: str, insist: bool, may_call: bool) -> str:
        """Closes reasoning that `prompt` opens. With `insist`, also keeps the model from opening any."""

    def prefilled(self, prompt: str, prefill: str) -> str:
        return prompt + prefill

    @abstractmethod
    def opening(self, prompt: str, written: str) -> Opening:
        """`written` is the part of the reply that `prompt` already ends in."""

    def restate(self, message: Message) -> Message:
        """An earlier reply, in a form that the template takes."""
        return message

    @abstractmethod
    def spell(self, calls: Sequence[Call]) -> str:
        """Calls as text, for a template that does not write them."""

    @abstractmethod
    def parser(self, start: Start, tools: list[Tool], strip: bool, bound: bool) -> ReplyParser:
        """`bound` says that the reply keeps to this format's `grammar`."""

    @abstractmethod
    def grammar(self, lark: LarkWriter, demand: Demand) -> str:
        """The body of the start rule."""
