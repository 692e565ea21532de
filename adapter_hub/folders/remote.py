"""Adapters in Hugging Face repositories."""

from pathlib import Path, PurePosixPath

from adapter_hub.errors import AdapterRefused, TooLarge
from adapter_hub.folders import search
from adapter_hub.folders.archives import place
from adapter_hub.settings import MIB

_WEIGHTS = (search.WEIGHTS, search.PICKLED_WEIGHTS, search.MLX_WEIGHTS)
_PLACEHOLDER = "adapter_model.bin"


class Repository:
    """Mirrors a repository's small files first, so that only the chosen checkpoints' weights are downloaded."""

    def __init__(self, repo: str, revision: str | None, root: Path, limit: int) -> None:
        self._repo, self._revision, self._root, self._room = repo, revision, root, limit
        self._sizes: dict[str, int] = {}

    def fetch(self, subfolder: str, which: search.Checkpoints | None) -> tuple[list[search.Candidate], list[str]]:
        from huggingface_hub import HfApi

        try:
            info = HfApi().model_info(self._repo, revision=self._revision, files_metadata=True)
        except Exception as error:
            raise self._unreachable(error) from error
        self._revision = info.sha  # every file from one commit, even if the branch moves meanwhile
        inside = [file for file in info.siblings or [] if PurePosixPath(file.rfilename).is_relative_to(subfolder)]
        self._sizes = {file.rfilename: file.size or 0 for file in inside}
        if not self._sizes:
            raise AdapterRefused(f"{self._repo} has no files in {subfolder or 'its root'}. Check `subfolder`.")
        for name in map(PurePosixPath, self._sizes):
            if name.name in (search.CONFIG, search.TRAINER_STATE):
                self._download(name)
            else:  # an empty pickle counts as finished weights until the choice is made
                stand_in = name.with_name(_PLACEHOLDER) if name.name in _WEIGHTS else name
                if (name.name in _WEIGHTS or not search.is_wanted(name)) and not (self._root / stand_in).exists():
                    place(self._root, str(stand_in)).touch()
        candidates, warnings = search.find_adapters(self._root / subfolder, which)
        for candidate in candidates:
            folder = PurePosixPath(candidate.folder.relative_to(self._root).as_posix())
            (candidate.folder / _PLACEHOLDER).unlink(missing_ok=True)
            weights = [folder / name for name in _WEIGHTS if str(folder / name) in self._sizes]
            beside = [folder, folder.parent] if candidate.run else [folder]
            formats = [
                name
                for name in map(PurePosixPath, self._sizes)
                for home in beside
                if name.is_relative_to(home) and search.is_format_file(str(name.relative_to(home)))
            ]
            for name in weights[:1] + formats:
                self._download(name)
        return candidates, warnings

    def _download(self, name: PurePosixPath) -> None:
        from huggingface_hub import hf_hub_download

        if str(name) not in self._sizes or (self._root / name).exists():
            return
        place(self._root, str(name))
        self._room -= self._sizes[str(name)]
        if self._room < 0:
            raise TooLarge(f"{name} ({self._sizes[str(name)] // MIB} MiB) takes the download past --max-upload.")
        try:
            hf_hub_download(self._repo, str(name), revision=self._revision, local_dir=self._root)
        except Exception as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> AdapterRefused:
        return AdapterRefused(
            f"{self._repo} could not be fetched from Hugging Face ({str(error).partition(chr(10))[0]}). "
            "Check the name and revision; for a private repository, start the hub with HF_TOKEN set."
        )
