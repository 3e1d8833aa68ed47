"""The `%%wgsl` cell magic."""

from __future__ import annotations

import keyword
import re
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

from ..core.errors import ArgumentError, DeviceError
from ..engine.device import init, of_kind
from ..ops import custom
from ..plan.wgsl_errors import ShaderError, Source

_CALL = "get_ipython().run_cell_magic('wgsl', "
_blank_lines = 0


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


class Failed:
    """What the name of a cell that did not compile stands for. Any use of it points back to that cell."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"{self._name} did not compile. Mend the cell that starts with `%%wgsl {self._name}`, and run it again."

    def __call__(self, /, *arrays: Any, **values: Any) -> NoReturn:
        raise ShaderError(repr(self))

    def __bool__(self) -> NoReturn:
        raise ShaderError(repr(self))

    def __getattr__(self, name: str) -> NoReturn:
        # Notebooks and debuggers ask every object for private names.
        raise AttributeError(name) if name.startswith("_") else ShaderError(repr(self))


def _note_blank_lines(info: Any) -> None:
    """IPython drops those above a magic, but the editor counts them."""
    global _blank_lines
    found = re.match(r"(\s*)%%wgsl", info.raw_cell or "")
    _blank_lines = found[1].count("\n") if found else 0


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext linmat` runs. It adds `%%wgsl`."""

    def wgsl(line: str, cell: str) -> custom.WgslKernel | Uncompiled:
        """`%%wgsl NAME [DEVICE]` compiles the cell with `lm.wgsl_kernel`, and names the kernel NAME."""
        source, device = _begin(shell, line, cell)
        absent = _without_webgpu(source, device)
        return _finish(shell, custom.compile_now(source, device) if absent is None else absent)

    shell.register_magic_function(wgsl, "cell")
    shell.events.register("pre_run_cell", _note_blank_lines)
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
    shell.user_ns[name] = Failed(name)
    # The kernel's source has the cell's own line numbers, even when it is compiled again as a string.
    lines = [*[""] * _blank_lines, f"// %%wgsl {name}", *cell.splitlines()]
    return Source(name, "\n".join(lines)), device


def _finish(shell: Any, kernel: custom.WgslKernel | Uncompiled) -> custom.WgslKernel | Uncompiled:
    shell.user_ns[kernel.name] = kernel
    return kernel
