"""Unpacks the files that an adapter needs from a zip or tar, and nothing outside one folder."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from adapter_hub.errors import AdapterRefused, TooLarge
from adapter_hub.folders.search import is_wanted
from adapter_hub.settings import MAX_ARCHIVE_FILES, MIB

_MAX_RATIO = 100  # weights barely compress, and text by about ten
_RATIO_FROM = 256 * MIB
_MAX_TAR_HEADER = MIB
_BROKEN = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError),
)


def place(root: Path, name: str) -> Path:
    """Where a member called `name` goes, with its folder made."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if not parts or parts[0].startswith("/") or ".." in parts or any(c in name for c in ":\0"):
        raise AdapterRefused(f"The file name {name[:200]!r} points outside the upload. Use relative names.")
    path = root.joinpath(*parts)
    try:
        if len(parts) > 16 or any(len(part.encode()) > 255 for part in parts) or path.exists():
            raise FileExistsError
        path.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, UnicodeEncodeError):
        raise AdapterRefused(f"The file name {name[:200]!r} is too long, or appears twice in the upload.") from None
    return path


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if not self.isreg() and self.size > _MAX_TAR_HEADER:  # tarfile reads a long name's record whole
            raise tarfile.ReadError("a header is too large")
        return super()._proc_member(archive)  # type: ignore[misc]


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Each file's name, size and content. A link has no content."""
    with archive.open("rb") as file:
        magic = file.read(4)
    if magic == b"GGUF":
        raise AdapterRefused("This is a GGUF file. Register the PEFT folder that it was converted from.")
    if magic.startswith(b"PK"):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.filename.endswith(("/", "\\")):
                    is_link = entry.external_attr >> 28 == 0xA
                    yield entry.filename, entry.file_size, None if is_link else zipped.open(entry)
        return
    with tarfile.open(archive, tarinfo=_BoundedTarInfo) as tarred:
        for member in tarred:
            name = member.name.removeprefix("./") + "/." * member.isdir()
            yield name, member.size, tarred.extractfile(member) if member.isreg() else None


def unpack(archive: Path, root: Path, limit: int) -> None:
    limit = min(limit, max(_RATIO_FROM, _MAX_RATIO * archive.stat().st_size))
    too_large = TooLarge(
        f"The archive holds over {MAX_ARCHIVE_FILES} files or expands past {limit // MIB} MiB (--max-upload, "
        f"or {_MAX_RATIO} times its size). Leave out optimizer states, or upload one checkpoint at a time."
    )
    root.mkdir(exist_ok=True)
    total = 0
    try:
        for count, (name, size, content) in enumerate(_members(archive)):
            total += max(size, 0)
            if count >= MAX_ARCHIVE_FILES or total > limit:
                raise too_large
            if name.endswith("/."):
                continue
            path = place(root, name)
            with path.open("wb") as file:  # other files stay empty: their names explain what this is instead
                if not is_wanted(path):
                    continue
                if content is None:
                    raise AdapterRefused(f"{name} is a link. Pack the file itself (tar -h, or zip without -y).")
                while block := content.read(MIB):
                    file.write(block)
    except (*_BROKEN, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):  # 22: a seek to a corrupt offset
            raise
        raise AdapterRefused(
            f"The file is not a whole, unencrypted zip or tar archive ({str(error).splitlines()[:1]}). Pack it again."
        ) from error
