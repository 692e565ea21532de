"""A model's prompt format: from a conversation to the exact text and ids that it was trained on."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from adapter_hub.core.models import FormatFacts, ModelSettings
from adapter_hub.errors import BadRequest
from adapter_hub.text.chat import Chat, Message, for_template, merge_systems, spell_out_tools
from adapter_hub.text.templates import Renderer
from adapter_hub.text.traits import Traits
from adapter_hub.text.vocabulary import Vocabulary

EMPTY_BLOCK = "<think>\n\n</think>\n\n"
FINAL_CHANNEL = "<|channel|>final<|message|>"
_OPEN_BLOCK = re.compile(r"<think>\s*$")
_ANY_BLOCK = re.compile(r"<think>\s*(</think>\s*)?$")
_GAP = "\ufdd0"  # a noncharacter: Unicode keeps it for a program's own use
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")

Opening = Literal["free", "reasoning", "content"]  # where the reply starts; from `free`, the model chooses


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    opening: Opening


@dataclass(frozen=True)
class PromptFormat:
    vocabulary: Vocabulary
    named_tokens: dict[str, str]
    templates: dict[str, str]
    traits: Traits | None  # None without a template
    end_tokens: dict[int, str]  # each id, and where it came from
    tokenizer_from: str
    template_from: str | None
    renderer: Renderer

    @property
    def turn_end(self) -> int | None:
        """The token that the template puts after a reply."""
        written = self.vocabulary.control_pattern.match(self.traits.after_answer.lstrip()) if self.traits else None
        return self.vocabulary.added.get(written[0] if written else self.named_tokens.get("eos_token", ""))

    def think_policy(self, settings: ModelSettings) -> tuple[str, str]:
        """The policy in force, and why."""
        if settings.prefill is not None:
            return "prefill", "settings"
        if settings.think != "auto":
            return settings.think, "settings"
        if self.traits and self.traits.empty_block:
            return "empty", "the template writes an empty block into finished turns"
        return "native", "the template writes no empty block"

    def facts(self, settings: ModelSettings) -> FormatFacts:
        think, think_from = self.think_policy(settings)
        return FormatFacts(
            tokenizer_from=self.tokenizer_from,
            template_from=self.template_from,
            end_tokens={self.vocabulary.text_of(token): origin for token, origin in self.end_tokens.items()},
            think=think,
            think_from=think_from,
        )

    def render(self, chat: Chat, settings: ModelSettings) -> Prompt:
        traits = self.traits
        if traits is None:
            raise BadRequest(
                "Neither this model nor its base has a chat template. Save the tokenizer beside the adapter, "
                "give the model a chat_template setting with PATCH /admin/adapters/{name}, or use /v1/completions.",
                "messages",
            )
        if reserved := [name for name in _RESERVED_VARIABLES if name in chat.template_variables]:
            raise BadRequest(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        messages, tools = list(chat.messages), chat.tools
        if settings.system is not None and all(message.role != "system" for message in messages):
            messages.insert(0, Message("system", settings.system))
        if not traits.keeps_systems:
            messages = merge_systems(messages)
        if not traits.lists_tools and (tools or any(m.calls or m.role == "tool" for m in messages)):
            messages, tools = spell_out_tools(messages, tools), []
        variables = chat.template_variables | {
            "messages": [for_template(message, traits.arguments_as_text) for message in messages],
            "tools": [{"type": "function", "function": tool.definition} for tool in tools] or None,
        }
        variables = _map_text(variables, lambda text: self._defuse(text, settings.allow_control_tokens))
        policy = self._policy_for(chat, settings)
        if policy == "empty" or chat.answer_at_once or chat.thinking is not None:
            variables["enable_thinking"] = bool(chat.thinking)
        source = self.templates.get("tool_use" if tools else "default", self.templates["default"])
        text = self.renderer.render(source, self.named_tokens | variables | {"add_generation_prompt": True})
        text, opening = _open_reply(text, policy, chat, settings, traits)
        return Prompt(text.replace(_GAP, ""), self.vocabulary.encode_around(text, _GAP), opening)

    def _policy_for(self, chat: Chat, settings: ModelSettings) -> str:
        if chat.thinking is None or (not chat.thinking and "</think>" in (settings.prefill or "")):
            return self.think_policy(settings)[0]
        return "native" if chat.thinking else "empty"

    def _defuse(self, text: str, allow_control_tokens: bool) -> str:
        """Puts a gap inside each typed control token, so that it is encoded as the text that it is."""
        if _GAP in text:
            raise BadRequest("The messages hold the noncharacter U+FDD0. Remove it.", "messages")
        if allow_control_tokens:
            return text
        return self.vocabulary.control_pattern.sub(lambda match: match[0][0] + _GAP + match[0][1:], text)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without(block: re.Pattern[str], text: str) -> str:
    found = block.search(text, max(0, len(text) - 64))
    return text[: found.start()] if found else text


def _open_reply(text: str, policy: str, chat: Chat, settings: ModelSettings, traits: Traits) -> tuple[str, Opening]:
    harmony, prefill = traits.call_style == "harmony", ""
    if policy == "prefill":
        prefill = settings.prefill or ""
        text = (_without(_ANY_BLOCK, text) if "<think>" in prefill else text) + prefill
    elif harmony:
        at_once = (policy == "empty" or chat.answer_at_once) and not chat.callable_tools  # calls have a channel too
        text += FINAL_CHANNEL if at_once else ""
    elif policy == "empty":
        own_spelling = traits.empty_block if settings.think == "auto" else None
        text = _without(_ANY_BLOCK, text) + (own_spelling or EMPTY_BLOCK)
    if chat.answer_at_once and (unopened := _without(_OPEN_BLOCK, text)) != text:
        text = unopened + EMPTY_BLOCK

    if harmony:
        return text, "content" if text.endswith(FINAL_CHANNEL) else "free"
    if _without(_OPEN_BLOCK, text) != text or prefill.rfind("<think>") > prefill.rfind("</think>"):
        return text, "reasoning"
    return text, "content" if prefill or _without(_ANY_BLOCK, text) != text else "free"
