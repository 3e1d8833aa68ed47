"""The `%%wgsl` cell magic."""

from __future__ import annotations

import keyword
import sys
from dataclasses import dataclass
from typing import Any

from ..core.errors import ArgumentError, DeviceError
from ..engine.device import init, of_kind
from ..ops import custom
from ..plan.wgsl_errors import Source

_CALL = "get_ipython().run_cell_magic('wgsl', "


@dataclass(frozen=True, repr=False)
class Uncompiled:
    """What a cell gives where there is no WebGPU. It is false, so that a shared notebook can go on without it."""

    name: str
    reason: str

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"{self.name} was not compiled: {self.reason}"

    def __call__(self, /, *arrays: Any, **values: Any) -> None:
        raise DeviceError(repr(self))


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext linmat` runs. It adds `%%wgsl`."""

    def wgsl(line: str, cell: str) -> custom.WgslKernel | Uncompiled:
        """`%%wgsl NAME [DEVICE]` compiles the cell with `lm.wgsl_kernel`, and names the kernel NAME."""
        source, device = _begin(shell, line, cell)
        absent = _without_webgpu(source, device)
        return _finish(shell, custom.compile_now(source, device) if absent is None else absent)

    shell.register_magic_function(wgsl, "cell")
    if sys.platform == "emscripten" and _awaited not in shell.input_transformers_post:
        shell.input_transformers_post.append(_awaited)


def _awaited(lines: list[str]) -> list[str]:
    """A magic cannot await, and some browsers cannot block. So there the cell becomes an `await` of our own."""
    if len(lines) != 1 or not lines[0].startswith(_CALL):
        return lines
    return [f"await __import__('linmat').interop.magic.run_async(get_ipython(), {lines[0].removeprefix(_CALL)}"]


async def run_async(shell: Any, line: str, cell: str) -> custom.WgslKernel | Uncompiled:
    source, device = _begin(shell, line, cell)
    await init()
    absent = _without_webgpu(source, device)
    return _finish(shell, await custom.compile_async(source, device) if absent is None else absent)


def _without_webgpu(source: Source, device: str | None) -> Uncompiled | None:
    try:
        if device is None:
            of_kind("webgpu")
    except DeviceError as error:
        return Uncompiled(source.name, str(error))
    return None


def _begin(shell: Any, line: str, cell: str) -> tuple[Source, str | None]:
    words = line.split()
    if len(words) not in (1, 2) or not words[0].isidentifier() or keyword.iskeyword(words[0]):
        raise ArgumentError(f"%%wgsl takes a Python name for the kernel, and a device if you wish; not {line!r}.")
    name = words[0]
    device = words[1] if len(words) == 2 else None
    # If the new text does not compile, the next cell must not run the old one as if it had.
    if isinstance(shell.user_ns.get(name), custom.WgslKernel):
        del shell.user_ns[name]
    text = "\n".join(cell.splitlines())
    return Source(name, text, first_line=2), device


def _finish(shell: Any, kernel: custom.WgslKernel | Uncompiled) -> custom.WgslKernel | Uncompiled:
    shell.user_ns[kernel.name] = kernel
    return kernel
