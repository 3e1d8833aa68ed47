"""`load`: from a folder, a file or a name on the Hub to a `Model`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.protocol import without_suspending
from ..core import options
from ..core.errors import ArgumentError, DeviceError, FormatError
from ..core.formats import PLANES
from ..core.progress import bar
from ..core.version import VERSION
from ..engine.device import Device, DeviceLike, best, chosen, init
from . import config as configs
from . import hub, packing, room, saved, text
from .checkpoints import GGUF, Checkpoint, Folder
from .model import Model

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_QUIET_SECONDS = 1


class _Request(NamedTuple):
    bits: int | None
    texts: list[str] | None
    device: Device
    progress: bool

    def bar(self, blocks: int, label: str) -> Any:
        return bar(blocks, label, show=self.progress, unit="block", delay=_QUIET_SECONDS)


def load(
    source: str | os.PathLike[str],
    *,
    bits: int | None = None,
    calibration: str | Iterable[str] | None = None,
    device: DeviceLike = None,
    progress: bool = True,
) -> Model:
    """The model in a Hugging Face folder, in a GGUF file, in what `Model.save` wrote, or under a name on the Hub.

    `bits` packs float weights by the recipe of `lm.quantize`. `calibration` is text like that which the model will
    read, or several texts, and tells that recipe which errors matter. A model from the Hub is packed only once.
    """
    work = _load(source, _checked(bits, calibration, device, progress))
    if not hub.IN_BROWSER or not _is_hub_name(source):
        return without_suspending(work)
    from pyodide.ffi import can_run_sync, run_sync

    if not can_run_sync():
        work.close()
        raise DeviceError("this browser cannot wait for a download here. Write `await lm.models.load_async(...)`.")
    model: Model = run_sync(work)
    return model


async def load_async(
    source: str | os.PathLike[str],
    *,
    bits: int | None = None,
    calibration: str | Iterable[str] | None = None,
    device: DeviceLike = None,
    progress: bool = True,
) -> Model:
    """`load`, also in browsers that cannot block."""
    if hub.IN_BROWSER:
        await init()
    return await _load(source, _checked(bits, calibration, device, progress))


def _checked(bits: Any, calibration: Any, device: DeviceLike, progress: Any) -> _Request:
    if bits is not None and (bits := options.integer("load", "bits", bits)) not in PLANES:
        raise ArgumentError(f"load: bits is {bits} but must be None or one of {', '.join(map(str, PLANES))}.")
    texts = None
    if calibration is not None:
        texts = (
            list(calibration) if isinstance(calibration, Iterable) and type(calibration) is not str else [calibration]
        )
        if not all(isinstance(each, str) for each in texts):
            raise ArgumentError(f"load: calibration is {calibration!r:.60}, but must be the text itself, or texts.")
        if not any(texts):
            raise ArgumentError("load: calibration is empty. Give some text, or None to do without.")
        if bits is None:
            raise ArgumentError("load: calibration guides the rounding, so it needs bits too, as in bits=4.")
    return _Request(bits, texts, chosen(device) or best(), options.flag("load", "progress", progress))


def _is_hub_name(source: Any) -> bool:
    if not isinstance(source, str) or os.path.exists(source) or source.endswith((".gguf", ".safetensors")):
        return False
    return bool(_HUB_NAME.fullmatch(source))


async def _load(source: Any, request: _Request) -> Model:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"load: source must be a path or a name on the Hub, not {type(source).__name__}.")
    if _is_hub_name(source):
        return await _from_hub(hub.Repository(str(source), request.progress), request)
    path = Path(os.path.expanduser(source))
    if source == "" or not path.exists():
        raise ArgumentError(
            f"load: {os.fspath(source)!r} does not exist, and is no model's name on the Hub, as in 'owner/model'."
        )
    if (path / saved.NAME_IN_FOLDER).is_file() and not (path / "config.json").exists():
        return _from_saved(path / saved.NAME_IN_FOLDER, request)
    if path.is_dir():
        if not (path / "config.json").exists() and (first := min(path.glob("*.gguf"), default=None)):
            raise FormatError(f"{path} has no config.json. For a GGUF model, give the file itself: {first}")
        _require_room(text.read_json(path / "config.json"), request)
        return _from_checkpoint(Folder(path), request)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF" and path.suffix != ".gguf":
            return _from_saved(path, request)
    checkpoint = GGUF(path)
    if checkpoint.is_packed and request.bits is not None:
        raise ArgumentError(f"load: {path} is packed already, and rounding twice does harm. Leave out bits.")
    needed = path.stat().st_size if request.bits is None else room.estimate(checkpoint.config, request.bits)
    room.require(checkpoint.config, request.bits, needed, request.device)
    return _from_checkpoint(checkpoint, request)


def _require_room(settings: dict[str, Any], request: _Request) -> None:
    config = configs.from_json(settings)
    float_bytes = 4 if (settings.get("dtype") or settings.get("torch_dtype")) == "float32" else 2
    room.require(config, request.bits, room.estimate(config, request.bits, float_bytes), request.device)
    room.require_table(config, request.bits, float_bytes, request.device)


async def _from_hub(repository: hub.Repository, request: _Request) -> Model:
    """Whatever can refuse the model does so before its weights are fetched."""
    config = await repository.config()
    try:
        _require_room(text.read_json(config), request)
        kept = repository.packed((VERSION, saved.VERSION, request.bits, request.texts))
        if request.bits is not None and (model := await _from_kept(kept, request)):
            return model
        described = text.from_folder(await repository.text_files())
        await repository.weights()
        model = _from_checkpoint(Folder(config.parent, described), request)
    except FormatError as error:
        await repository.forget(config.parent, error)
        raise
    if request.bits is not None and repository.is_whole:
        await kept.keep(model)
        kept.tidy()
    return model


async def _from_kept(kept: hub.Kept, request: _Request) -> Model | None:
    """A damaged one counts as none, and is made anew."""
    try:
        with contextlib.suppress(FormatError, OSError):
            if path := await kept.find():
                return _from_saved(path, request._replace(bits=None, texts=None))
    finally:
        kept.tidy()
    return None


def _from_checkpoint(source: Checkpoint, request: _Request) -> Model:
    with request.bar(source.config.blocks, "Loading" if request.bits is None else "Quantising") as shown:
        decoder = packing.decoder_of(source, request.bits, request.texts, request.device, shown.update)
    return Model(decoder, source.text)


def _from_saved(path: Path, request: _Request) -> Model:
    source = saved.Saved(path)
    room.require(source.config, None, path.stat().st_size, request.device)
    with request.bar(source.config.blocks, "Loading") as shown:
        model = Model(source.decoder(request.device, shown.update), source.text)
    if request.bits not in (None, model.bits) or request.texts is not None:
        raise ArgumentError(
            f"load: {path} was saved with bits={model.bits}, and loads as it is. Leave out bits and calibration, or "
            "load the model that it was made from."
        )
    return model
