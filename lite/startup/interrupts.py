"""Stop, as far as the browser allows it. lite/web/boot/stop.js is the page's side, and offers a restart otherwise.

The page sends a message, which arrives when the cell waits for something. Where it can share memory with the kernel,
it also raises SIGINT, which reaches a cell that computes.
"""

import asyncio
import signal
import sys
import time
from collections.abc import Coroutine
from types import FrameType
from typing import Any

import js
import pyodide_js
from pyodide.ffi import create_proxy

Reply = dict[str, Any]

_INTERRUPTED = {"status": "error", "ename": "KeyboardInterrupt", "evalue": "", "traceback": ["KeyboardInterrupt"]}
_monitoring = sys.monitoring  # type: ignore[attr-defined]  # The site's Python is newer than the build's.
_TOOL = 4
# Where Python itself looks for signals.
_CHECKPOINTS = (_monitoring.events.PY_START, _monitoring.events.JUMP)
# Pyodide calls these as it hands objects to JavaScript, and would turn an exception there into one of its own.
_GLUE = {"abc", "asyncio", "collections", "inspect", "pyodide", "_pyodide", "weakref", "_weakrefset"}
_NAP_SECONDS = 0.02
_sleep = time.sleep


class Stopper:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: Any = None
        """The task that runs the current cell."""
        self._has_signals = False
        _monitoring.use_tool_id(_TOOL, "Stop")
        for event in _CHECKPOINTS:
            _monitoring.register_callback(_TOOL, event, self._at_checkpoint)
        signal.signal(signal.SIGINT, lambda _, frame: self._stop(frame))
        js.addEventListener("message", create_proxy(self._receive))
        time.sleep = sleep  # type: ignore[assignment]

    async def watch(self, running: Coroutine[Any, Any, Reply]) -> Reply:
        """The reply of a cell that Stop may end."""
        self._cell = task = asyncio.ensure_future(running)
        try:
            reply = await task
        except asyncio.CancelledError:  # Its packages were still loading.
            return _INTERRUPTED
        finally:
            self._cell = None
            _monitoring.set_events(_TOOL, 0)
        was_cancelled = task.cancelling() and "CancelledError" in reply.get("ename", "")
        return reply | _INTERRUPTED if was_cancelled else reply

    def _receive(self, event: Any) -> None:
        match getattr(event.data, "linmat", None):
            case "signals":
                pyodide_js.setInterruptBuffer(event.data.signals)
                self._has_signals = True
            case "stop" if self._has_signals:
                # The signal may have been seen already, and one Stop must not count twice.
                pyodide_js.checkInterrupt()
            case "stop":
                self._stop(None)

    def _stop(self, frame: FrameType | None) -> None:
        if self._cell is None or self._cell.done():
            return
        # Raised anywhere else, as in the event loop, it would be lost, and the cell's reply with it.
        if self._is_in_cell(frame) and not _is_glue(frame):
            raise KeyboardInterrupt
        if self._cell.get_coro().cr_running:
            # It is in the middle of a call, perhaps put aside by JSPI, and cancelling would not end that.
            _monitoring.restart_events()
            _monitoring.set_events(_TOOL, sum(_CHECKPOINTS))
        else:
            self._cell.cancel()

    def _at_checkpoint(self, *place: object) -> object:
        frame = sys._getframe(1)
        if not self._is_in_cell(frame):
            return _monitoring.DISABLE
        if _is_glue(frame):
            # The callers that JSPI had put aside were left without checkpoints, and get them now.
            return _monitoring.restart_events()
        _monitoring.set_events(_TOOL, 0)
        raise KeyboardInterrupt

    def _is_in_cell(self, frame: FrameType | None) -> bool:
        while frame and frame.f_globals is not self._shell.user_global_ns:
            frame = frame.f_back
        return frame is not None


def _is_glue(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _GLUE


def sleep(seconds: float) -> None:
    """`time.sleep` in short naps, between which Stop can end it."""
    end = time.monotonic() + seconds
    _sleep(min(seconds, _NAP_SECONDS))
    while (left := end - time.monotonic()) > 0:
        _sleep(min(left, _NAP_SECONDS))
