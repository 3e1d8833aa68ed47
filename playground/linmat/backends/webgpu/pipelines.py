"""Compiled shaders, by variant."""

from __future__ import annotations

from typing import Any

from .driver import CompileError, Driver
from .kernel import Kernel, is_written

_MAX_PIPELINES = 512


class Pipelines:
    """Keeps the most recently used. A failure is kept as its message, so that a fallback pays for it once."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._kept: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, kernel: Kernel) -> Any:
        key = _key(kernel)
        pipeline = self._kept.pop(key, None)
        if pipeline is None:
            try:
                pipeline = self._driver.create_pipeline(kernel.source(), _written(kernel))
            except CompileError as error:
                pipeline = str(error)
        self._kept[key] = pipeline
        if len(self._kept) > _MAX_PIPELINES:
            del self._kept[next(iter(self._kept))]
        if isinstance(pipeline, str):
            raise CompileError(pipeline)
        return pipeline

    async def check(self, kernel: Kernel) -> None:
        """Raises what `get` could not, in a browser that cannot block."""
        if _key(kernel) not in self._kept and (
            message := await self._driver.check_shader(kernel.source(), _written(kernel))
        ):
            raise CompileError(message)


def _key(kernel: Kernel) -> str:
    return f"{kernel.shader} {kernel.variant()}"


def _written(kernel: Kernel) -> list[bool]:
    return list(map(is_written, kernel.views))
