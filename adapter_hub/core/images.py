"""Images in a job. They travel as their files, which are many times smaller than what a tower reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PlacedImage:
    content: bytes = field(repr=False)  # a file that is known to decode
    options: str  # JSON, for the image processor
    digest: bytes  # of those two
    runs: tuple[range, ...]  # the prompt's positions that its rows take; tiles have text between them
    grid: tuple[int, ...] = ()  # its patches along each axis, where positions have several
    is_bidirectional: bool = False  # each row of a run sees the whole run


@dataclass(frozen=True)
class ImageRows:
    """What a sequence's images make of one chunk of it."""

    places: list[int]  # which of the chunk's rows are an image's
    embeddings: Any  # [1 + layers that add more, places, hidden], or None without places
    positions: Any  # [axes, rows], or None where they are as for text
    stand_in: int | None  # the token that those rows are to tables other than the embedding


def image_salt(images: Sequence[PlacedImage], start: int, end: int) -> bytes:
    """Names the images that begin in these positions. Their token ids are the same for every image."""
    return b"".join(image.digest for image in images if start <= image.runs[0].start < end)


def bidirectional_runs(images: Sequence[PlacedImage]) -> Iterator[range]:
    return (run for image in images if image.is_bidirectional for run in image.runs)


def whole_end(images: Sequence[PlacedImage], end: int) -> int:
    """The first place from `end` on at which a chunk may end: rows that see each other are computed together."""
    return next((run.stop for run in bidirectional_runs(images) if run.start < end < run.stop), end)
