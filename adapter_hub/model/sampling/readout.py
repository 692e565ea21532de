"""The end of a step, shared by both runners: which rows need logits, and what each chunk gets back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from adapter_hub.core.steps import Chunk, Outcome
from adapter_hub.errors import OutOfMemory
from adapter_hub.model.sampling.sampler import Readout, Row

LOGIT_ROWS = 96  # rows of logits alive at once, so that scoring a prompt never takes length times vocabulary


def wanted_rows(chunks: list[Chunk]) -> tuple[list[Row], list[int]]:
    """The rows that need logits, and their places in the flat batch."""
    rows, places, first = [], [], 0
    for chunk in chunks:
        for positions, scoring in ((chunk.scored, True), (chunk.sampled, False)):
            rows += [Row(chunk, position, scoring) for position in positions]
            places += [first + position - chunk.start for position in positions]
        first += chunk.size
    return rows, places


def read_out(chunks: list[Chunk], rows: list[Row], logits_of: Callable[[slice], Tensor]) -> list[Outcome]:
    parts = [slice(first, first + LOGIT_ROWS) for first in range(0, len(rows), LOGIT_ROWS)]
    readouts = [Readout(logits_of(part).float(), rows[part]) for part in parts]
    outcomes = {chunk.key: Outcome() for chunk in chunks}
    for readout in readouts:
        for row, token in zip(readout.rows, readout.collect(), strict=True):
            outcome = outcomes[row.chunk.key]
            if token is None:
                outcome.finite = False
            else:
                (outcome.scores if row.scoring else outcome.tokens).append(token)
    return list(outcomes.values())


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "Cannot allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


@contextmanager
def on_device() -> Iterator[None]:
    """No gradients, and every way of running out of memory as one error."""
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            "The device ran out of memory for this request even on its own. "
            "Shorten it, or restart the hub with a smaller --kv-memory or --adapter-memory."
        ) from error
