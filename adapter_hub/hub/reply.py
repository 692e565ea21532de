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


class Reply:
    def __init__(self, index: int, plan: Plan) -> None:
        self.index, self.plan, self.model = index, plan, plan.model
        self.pieces: list[Piece] = []
        self.calls: list[ToolCall] = []
        self.tokens: list[Token] = []
        self.scores: list[Token] = []
        self.finish: str | None = None  # stop, length or tool_calls
        self.cached = self.reasoning_tokens = 0
        self.queued = 0.0
        self.submitted = self.first_token_at = self.last_token_at = time.perf_counter()
        self._parser = plan.parser()
        self._detokenizer = Detokenizer(self.model.text.format.vocabulary, self._parser.markers, plan.is_chat)
        self._stops = StopScanner(plan.stop)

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
        return Delta(self, self.pieces, self.tokens, True, self.finish)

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
            if token.id not in self.plan.job.end_ids:
                self.reasoning_tokens += self._parser.state == "reasoning"
                delta.pieces += self._parser.feed(self._stops.feed(self._detokenizer.feed(token.id)))
            if self._stops.found or (self.plan.one_call and self._parser.finished_calls):
                finish = "stop"
                break
        if finish:
            rest = "" if self._stops.found else self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
            delta.pieces += self._parser.feed(rest, final=True)
        self.tokens += delta.tokens
        self.pieces += delta.pieces
        for piece in delta.pieces:
            if piece.kind == "call":
                self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", piece.text, ""))
            elif piece.kind == "arguments":
                self.calls[-1].arguments += piece.text
        self.finish = delta.finish = "tool_calls" if finish == "stop" and self.calls else finish
        return delta
