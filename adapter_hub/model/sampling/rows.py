"""Which of a step's rows need logits."""

from dataclasses import dataclass

from adapter_hub.core.steps import Chunk


@dataclass(slots=True)
class Row:
    """One position whose logits are wanted, either to score the known next token or to choose one."""

    chunk: Chunk
    position: int
    scoring: bool


def wanted_rows(chunks: list[Chunk]) -> tuple[list[Row], list[int]]:
    """The rows that need logits, and their places in the flat batch."""
    rows, places, first = [], [], 0
    for chunk in chunks:
        for positions, scoring in ((chunk.scored, True), (chunk.sampled, False)):
            rows += [Row(chunk, position, scoring) for position in positions]
            places += [first + position - chunk.start for position in positions]
        first += chunk.size
    return rows, places
