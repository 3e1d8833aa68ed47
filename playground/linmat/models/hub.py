"""A model on the Hugging Face Hub: through its own client natively, and through `downloads` in a browser."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from pathlib import Path

from ..core import cache
from ..core.errors import DownloadError, FormatError
from ..io.shards import INDEX, WEIGHTS, shard_names
from . import downloads, text
from .model import Model
from .transfer import MissingFileError

IN_BROWSER = sys.platform == "emscripten"


class Repository:
    """Natively, none of its coroutines suspends."""

    def __init__(self, name: str, progress: bool) -> None:
        self.name, self._progress = name, progress
        self._revision: str | None = None
        """Natively, the commit of the first file, so that all files are of one version."""
        self.is_whole = True
        """False if a file counted as absent only because the Hub could not be asked."""

    async def _fetch(self, file: str) -> Path:
        if IN_BROWSER:
            return await downloads.download(self.name, file, progress=self._progress and file.endswith(".safetensors"))
        import huggingface_hub
        from huggingface_hub import errors

        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):
                self.is_whole &= huggingface_hub.try_to_load_from_cache(self.name, file) is not None
            raise MissingFileError(f"could not get {file} of {self.name}: {error}") from None
        except Exception as error:  # Its HTTP library's errors come through as they are.
            raise DownloadError(f"could not download {file} of {self.name}: {error}") from error
        self._revision = path.parent.name
        return path

    async def config(self) -> Path:
        try:
            return await self._fetch("config.json")
        except DownloadError as error:
            raise DownloadError(f"{self.name!r} is no file or folder here, so the Hub was asked, and {error}") from None

    async def text_files(self) -> Path:
        """Fetches the tokenizer and the settings, and returns the folder."""
        folder = (await self._fetch("tokenizer.json")).parent
        for file in text.OPTIONAL_FILES:
            with contextlib.suppress(MissingFileError):
                await self._fetch(file)
        return folder

    async def weights(self) -> None:
        try:
            await self._fetch(WEIGHTS)
        except MissingFileError as missing:
            try:
                index = await self._fetch(INDEX)
            except MissingFileError:
                raise missing from None
            for shard in shard_names(index):
                await self._fetch(shard)

    async def forget(self, folder: Path, error: FormatError) -> None:
        """A file that came damaged must not be kept. The Hub's client checks."""
        if IN_BROWSER:
            for path in list(folder.iterdir()):
                if str(path) in str(error):
                    await downloads.forget(self.name, path.name)

    def packed(self, recipe: object) -> Kept:
        """Where this version of the model is kept once `recipe` has packed it."""
        digest = hashlib.sha256(repr((downloads.address(self.name, ""), self._revision, recipe)).encode()).hexdigest()
        return Kept(self.name, f"packed-{digest[:24]}.safetensors")


class Kept:
    """A packed model in the user's cache folder, or in the browser's Cache Storage. Losing it only costs time."""

    def __init__(self, repository: str, file: str) -> None:
        self._url = downloads.address(repository, file)
        self._path = cache.folder() / "models" / f"{repository.replace('/', '--')}-{file}"

    async def find(self) -> Path | None:
        if IN_BROWSER:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            return self._path if await downloads.restore(self._url, self._path) else None
        return self._path if self._path.is_file() else None

    async def keep(self, model: Model) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            model.save(self._path)
            if IN_BROWSER:
                await downloads.keep(self._url, self._path)

    def tidy(self) -> None:
        """A browser's files take its memory."""
        if IN_BROWSER:
            self._path.unlink(missing_ok=True)
