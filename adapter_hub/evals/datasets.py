"""A file of examples: read whole or refused, and stored."""

from collections.abc import Sequence

import msgspec

from adapter_hub.errors import BadDataset
from adapter_hub.evals.examples import Example, read_example
from adapter_hub.evals.records import read_records
from adapter_hub.settings import MAX_EVAL_ROWS

Problem = tuple[int, str]  # a line, and what is wrong with it
ENOUGH_PROBLEMS = 100
_LISTED = 10


def refuse_rows(filename: str, problems: Sequence[Problem]) -> BadDataset:
    lines = [f"  line {line}: {problem.rstrip('.')}." for line, problem in problems[:_LISTED]]
    if len(problems) > _LISTED:
        lines.append(f"  and {'at least ' * (len(problems) >= ENOUGH_PROBLEMS)}{len(problems) - _LISTED} more.")
    heading = f"{filename} has rows that cannot be used, so nothing was run:"
    return BadDataset("\n".join([heading, *lines]), "data")


def read_dataset(raw: bytes, filename: str) -> list[Example]:
    """Every row that is not blank is either returned or reported."""
    examples, problems = [], []
    for line, record in read_records(raw, filename):
        try:
            examples.append(read_example(line, record))
        except (ValueError, RecursionError) as error:
            problems.append((line, str(error)))
        if len(examples) > MAX_EVAL_ROWS:
            raise BadDataset(f"{filename} is over the limit of {MAX_EVAL_ROWS} rows. Evaluate a sample of it.")
        if len(problems) >= ENOUGH_PROBLEMS:
            break
    if problems:
        raise refuse_rows(filename, problems)
    if not examples:
        raise BadDataset(f"{filename} has no rows.")
    return examples


def unused_fields(examples: Sequence[Example]) -> list[str]:
    """The first few fields that hold something which no model is shown."""
    empty: tuple[object, ...] = (None, "", [], {})
    names = dict.fromkeys(name for e in examples for name, value in e.extra.items() if value not in empty)
    return [name[:80] for name in list(names)[:20]]


# Examples are encoded and decoded one at a time: one call for them all would hold the interpreter's
# lock, and so the event loop, for as long as it took.
def encode_examples(examples: Sequence[Example]) -> bytes:
    return b"[" + b",".join([msgspec.json.encode(example) for example in examples]) + b"]"


def decode_examples(stored: str) -> list[Example]:
    decoder = msgspec.json.Decoder(Example)
    return [decoder.decode(raw) for raw in msgspec.json.decode(stored, type=list[msgspec.Raw])]
