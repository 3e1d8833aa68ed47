"""all-MiniLM-L6-v2, from the visitor's own files or from the Hub."""

import hashlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import linmat as lm

from . import hub

if TYPE_CHECKING:
    from minilm import FILES, MiniLM
else:
    from .minilm import FILES, MiniLM

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
# A browser rewrites the JSON that is uploaded to it, so config.json has no fixed checksum.
_SHA256 = {"model.safetensors": "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db"}


class ModelError(lm.LinmatError):
    """The model cannot be fetched, or one of its files is wrong."""

    def _render_traceback_(self) -> list[str]:
        return [f"ModelError: {self}"]


async def load_minilm(device: lm.Device, *, verify: bool = True) -> MiniLM:
    """The model on `device`. A file in the notebook's folder takes the place of the download of that name.

    With `verify`, such a file of weights must be the published one. Without, it may be any BERT that fits its config.
    """
    own = [name for name in FILES if Path(name).is_file()]
    with tempfile.TemporaryDirectory() as scratch:
        paths, digests = {}, {}
        for name in FILES:
            if name not in own:
                paths[name] = await _downloaded(name)
                continue
            print(f"{name}: using your file")
            # Each opening of a file on a browser's drive transfers all of it, so it is read once.
            data = Path(name).read_bytes()
            paths[name], digests[name] = Path(scratch, name), hashlib.sha256(data).hexdigest()
            paths[name].write_bytes(data)
        try:
            model = MiniLM(paths, device)
        except lm.FormatError as error:
            problem = str(error)
            for name, path in paths.items():
                problem = problem.replace(str(path), name)
            raise ModelError(f"{problem}\n{await _remedy(problem, own)}") from None
    for name, digest in digests.items():
        if verify and digest != _SHA256.get(name, digest):
            raise ModelError(
                f"{name} is not the published file: its checksum differs, so it is damaged or holds another model.\n"
                f"{await _remedy(name, own)} If you mean to use another model, pass verify=False."
            )
    return model


async def _downloaded(name: str) -> Path:
    try:
        return await hub.download(REPOSITORY, name)
    except OSError as error:
        raise ModelError(
            f"{error}\nRun the cell again, or get {', '.join(FILES)} from https://huggingface.co/{REPOSITORY}"
            " and put them beside this notebook, with the Upload button of the file browser."
        ) from None


async def _remedy(problem: str, own: list[str]) -> str:
    if blamed := [name for name in own if name in problem]:
        return f"Replace your {' or '.join(blamed)}, or delete it in the file browser to use the download."
    for name in FILES:
        if name in problem:
            await hub.forget(REPOSITORY, name)
    return "That download has been thrown away. Run the cell again to fetch it anew."
