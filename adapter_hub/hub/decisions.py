"""Answers multiple-choice questions from one forward pass each."""

import asyncio
from typing import Any

from adapter_hub.core.models import SamplingOptions
from adapter_hub.hub.hub import Hub
from adapter_hub.hub.models import Model
from adapter_hub.hub.requests import Request
from adapter_hub.text import decisions
from adapter_hub.text.chat import Chat, Message
from adapter_hub.text.decisions import LETTERS, Question


class Decider:
    def __init__(self, hub: Hub, model: Model, state: Any) -> None:
        self._hub, self._model, self._config = hub, model, model.text.decisions
        self._state = decisions.render_state(state)
        self._letters = decisions.letter_ids(model.text.format.vocabulary)
        self.input_tokens = 0

    async def answer_all(self, questions: dict[str, Question]) -> dict[str, Any]:
        """Questions run together, so they share the state's blocks in the prefix cache."""
        tasks = [asyncio.ensure_future(self._answer(question)) for question in questions.values()]
        try:
            return dict(zip(questions, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, question: Question) -> dict[str, Any]:
        return decisions.answer(question, await self._weigh(question, decisions.option_lines(question)))

    async def _weigh(self, question: Question, lines: dict[str, str]) -> dict[str, float]:
        if len(lines) == 1:
            return dict.fromkeys(lines, 1.0)
        if len(lines) <= len(LETTERS):
            return (await self._ask(question, lines, [list(lines)]))[0]
        wide = self._config.wide_choice
        groups = await self._ask(question, lines, decisions.split_evenly(list(lines), wide.group))
        keep = min(wide.keep, max(map(len, groups)) - 1)  # every round must drop someone
        finalists = {key for group in groups for key in sorted(group, key=group.__getitem__, reverse=True)[:keep]}
        final = await self._weigh(question, {key: line for key, line in lines.items() if key in finalists})
        first = {key: probability for group in groups for key, probability in group.items()}
        return decisions.combine_rounds(first, final, wide.residual)

    async def _ask(self, question: Question, lines: dict[str, str], groups: list[list[str]]) -> list[dict[str, float]]:
        system = self._model.settings.decision_system
        opening = [] if system == "" else [Message("system", system or decisions.DEFAULT_SYSTEM)]
        requests = []
        for keys in groups:
            text = decisions.render_question(self._state, question, [lines[key] for key in keys])
            chat = Chat([*opening, Message("user", text)], answer_at_once=True)
            requests.append(Request(chat, SamplingOptions(temperature=0), 1, watch_ids=self._letters[: len(keys)]))
        replies = await (await self._hub.generate(self._model, *requests)).wait()
        self.input_tokens += sum(len(reply.plan.job.prompt) for reply in replies)
        temperature = self._config.temperature_by_type.get(question.type, 1.0)
        return [
            dict(zip(keys, decisions.softmax(list(reply.tokens[0].watched), temperature), strict=True))
            for keys, reply in zip(groups, replies, strict=True)
        ]
