"""One choice of a reply, built up from its job's tokens."""

import secrets
import time
from dataclasses import dataclass, field

from adapter_hub.core.jobs import Progress, Token
from adapter_hub.hub.requests import Plan
from adapter_hub.text.chat import ToolCall
from adapter_hub.text.replies import Piece
from adapter_hub.text.scanning import Detokenizer, StopScanner


@dataclass(slots=True)
class Delta:
    reply: "Reply"
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    is_first: bool = False
    finish: str | None = None
    starts: list[int] = field(default_factory=list)  # where in `pieces` each token's begin

    def by_token(self) -> list["Delta"]:
        """A delta for each token, with the pieces that it let through. The last also has what was held back."""
        if len(self.tokens) < 2:
            return [self]
        spans = zip(self.tokens, self.starts, [*self.starts[1:], None], strict=True)
        deltas = [Delta(self.reply, self.pieces[start:end], [token], starts=[0]) for token, start, end in spans]
        deltas[0].is_first, deltas[-1].finish = self.is_first, self.finish
        return deltas


class Reply:
    def __init__(self, index: int, plan: Plan) -> None:
        self.index, self.plan, self.model = index, plan, plan.model
        self.pieces: list[Piece] = []
        self.calls: list[ToolCall] = []
        self.tokens: list[Token] = []
        self.scores: list[Token] = []
        self.finish: str | None = None  # stop, length or tool_calls
        self.stop_token: int | None = None
        self.cached = self.reasoning_tokens = 0
        self.queued = 0.0
        self.submitted = self.first_token_at = self.last_token_at = time.perf_counter()
        self._parser = plan.parser()
        self._vocabulary = self.model.text.format.vocabulary
        self._detokenizer = Detokenizer(self._vocabulary, plan.starts_text)
        self._stops = StopScanner(plan.stops, plan.include_stop)
        self._starts: list[int] = []
        self._arguments: list[str] = []  # of the last call

    def text_of(self, kind: str) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    @property
    def content(self) -> str:
        return self.text_of("content")

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def as_delta(self) -> Delta:
        """The whole reply as if it had come in one step."""
        return Delta(self, self.pieces, self.tokens, True, self.finish, self._starts)

    def take(self, progress: Progress) -> Delta | None:
        """Tokens are read one at a time, so the result does not depend on how they were batched."""
        self.scores += progress.scores
        self.cached, self.queued, self.last_token_at = progress.cached, progress.queued, time.perf_counter()
        if not progress.tokens and not progress.finish:
            return None
        delta = Delta(self, is_first=not self.tokens)
        if delta.is_first:
            self.first_token_at = self.last_token_at
        finish = progress.finish
        for token in progress.tokens:
            delta.tokens.append(token)
            delta.starts.append(len(delta.pieces))
            self.tokens.append(token)
            delta.pieces += self._parser.feed(self._text_of(token.id))
            if self._stops.found or (self.plan.one_call and self._parser.finished_calls):
                finish = "stop"
                break
        if finish:
            rest = "" if self._stops.found else self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
            end = "" if self.stop_token is None else self._vocabulary.text_of(self.stop_token)
            delta.pieces += self._parser.feed(rest) + self._parser.finish(end)
        self._starts += [len(self.pieces) + start for start in delta.starts]
        self._record(delta.pieces)
        if finish:
            self._settle_call()
        self.finish = delta.finish = "tool_calls" if finish == "stop" and self.calls else finish
        return delta

    def _text_of(self, token: int) -> str:
        """What `token` lets through the stop strings, which do not apply before `min_tokens`."""
        plan = self.plan
        is_hidden, may_stop = token in plan.hidden, len(self.tokens) > plan.job.min_tokens
        if token in plan.job.end_ids:
            self.stop_token, is_hidden = token, is_hidden or not plan.include_stop
        else:
            self.reasoning_tokens += self._parser.state == "reasoning"
        if is_hidden:
            return self._stops.feed(plan.stops.stand_ins.get(token, "")) if may_stop else ""
        text = self._detokenizer.feed(token)
        return self._stops.feed(text) if may_stop else text

    def _record(self, pieces: list[Piece]) -> None:
        for index, piece in enumerate(pieces):
            if piece.kind == "call" and self.plan.one_call and self.calls:
                del pieces[index:]  # some formats write all calls in one block
                break
            self.pieces.append(piece)
            if piece.kind == "arguments":
                self._arguments.append(piece.text)
            else:
                self._settle_call()
            if piece.kind == "call":
                self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", piece.text, ""))

    def _settle_call(self) -> None:
        """A call has its arguments once anything follows them, or the reply ends."""
        if self._arguments:
            self.calls[-1].arguments, self._arguments = "".join(self._arguments), []
