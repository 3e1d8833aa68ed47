"""The progress bar of long jobs, in terminals and notebooks alike."""

from __future__ import annotations

import sys
from typing import Any


def bar(total: int | None, label: str, *, show: bool = True, **options: Any) -> Any:
    """A tqdm bar. It is plain text, because JupyterLite's kernel has no widgets."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        # Pyodide cannot start tqdm's monitor thread.
        monitor_interval = 0

    # A notebook paints stderr red, as if something had gone wrong.
    ipython = sys.modules.get("IPython")
    stream = sys.stdout if ipython and ipython.get_ipython() else sys.stderr
    return Bar(total=total, desc=label, disable=not show, file=stream, **{"ncols": 76, **options})
