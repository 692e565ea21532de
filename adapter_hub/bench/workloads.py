"""What each workload sends. A round's prompts are new, so every round starts with a cold prefix cache."""

import random
from collections.abc import Callable
from dataclasses import dataclass

Messages = list[dict[str, str]]
_WORDS = [
    "time",
    "year",
    "people",
    "way",
    "day",
    "thing",
    "world",
    "life",
    "hand",
    "part",
    "child",
    "eye",
    "place",
    "work",
    "week",
    "case",
    "point",
    "number",
    "group",
    "problem",
    "fact",
    "water",
    "room",
    "mother",
    "area",
    "money",
    "story",
    "month",
    "book",
    "word",
    "business",
    "side",
    "kind",
    "head",
    "house",
    "service",
    "friend",
    "power",
    "hour",
    "game",
    "line",
    "end",
    "member",
    "law",
    "car",
    "city",
    "name",
    "team",
    "minute",
    "idea",
    "body",
    "back",
    "parent",
    "face",
    "level",
    "office",
    "door",
    "health",
    "person",
    "art",
    "war",
    "history",
    "party",
    "result",
    "change",
    "morning",
    "reason",
    "research",
    "moment",
    "air",
    "teacher",
    "force",
    "education",
    "foot",
    "age",
    "policy",
    "music",
    "market",
    "sense",
    "nation",
    "plan",
    "college",
    "interest",
    "experience",
    "effect",
    "class",
    "control",
    "care",
    "field",
    "role",
    "effort",
    "rate",
    "heart",
    "drug",
    "show",
    "leader",
    "light",
    "voice",
    "mind",
    "price",
    "report",
    "decision",
    "view",
    "town",
    "road",
    "arm",
    "value",
    "building",
    "action",
    "model",
    "season",
    "tax",
    "player",
    "record",
    "paper",
    "space",
    "ground",
    "form",
    "event",
    "matter",
    "center",
    "couple",
    "site",
    "project",
    "activity",
    "star",
    "table",
    "need",
    "court",
    "oil",
    "cost",
    "industry",
    "figure",
    "street",
    "image",
    "phone",
    "data",
    "picture",
    "practice",
    "piece",
    "land",
    "product",
    "doctor",
    "wall",
    "worker",
    "news",
    "test",
    "movie",
    "north",
    "love",
    "support",
    "step",
    "baby",
    "computer",
    "type",
    "film",
    "tree",
    "source",
    "hair",
    "window",
    "evidence",
]
_FIELDS = (
    "health",
    "speed",
    "armor",
    "timer",
    "flags",
    "state",
    "angle",
    "level",
    "score",
    "frame",
    "power",
    "range",
)


@dataclass(frozen=True)
class Call:
    adapter: int
    messages: Messages
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Workload:
    clients: int
    calls: Callable[[random.Random], list[Call]]


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def word_lists(
    clients: int,
    requests: int,
    adapters: int,
    words: int = 40,
    shared: int = 0,
    output: int = 64,
    temperature: float = 0,
) -> Workload:
    def calls(rng: random.Random) -> list[Call]:
        system = [{"role": "system", "content": _words(rng, shared)}] if shared else []
        order = rng.sample([index % adapters for index in range(requests)], requests)
        return [
            Call(
                adapter,
                [*system, {"role": "user", "content": _words(rng, words)}],
                output,
                temperature,
                rng.getrandbits(30),
            )
            for adapter in order
        ]

    return Workload(clients, calls)


def _redrafts(rng: random.Random) -> list[Call]:
    """A matcher's third round: two drafts of about 200 tokens, which differ a little, and a request for the next."""
    calls = []
    for adapter in range(2):
        lines = [f"    unit->{field} = other->{rng.choice(_FIELDS)} + {rng.randrange(10, 99)};" for field in _FIELDS]
        messages = [{"role": "user", "content": "Write update_unit in C."}]
        for _ in range(2):
            draft = "\n".join(["void update_unit(Unit *unit, Unit *other) {", *lines, "    unit->dirty = 1;", "}"])
            index, number = rng.randrange(len(lines)), rng.randrange(10, 99)
            advice = f"Almost. For {_FIELDS[index]}, add {number} instead. Write the whole function again."
            messages += [{"role": "assistant", "content": draft}, {"role": "user", "content": advice}]
            lines[index] = f"{lines[index].rpartition('+')[0]}+ {number};"
        calls.append(Call(adapter, messages, 200))
    return calls


WARM_UP = word_lists(8, 8, 8, words=4, output=4)
WORKLOADS = {
    "mixed": word_lists(16, 32, 8),
    "same": word_lists(16, 32, 1),
    "solo": word_lists(1, 4, 4),
    "sweep": word_lists(4, 24, 4, words=20, shared=600, output=16),
    "draft": Workload(1, _redrafts),
    "novel": word_lists(1, 4, 4, output=128, temperature=1.5),
}
