"""What the notebooks share. The site installs this package; native Jupyter finds it beside them.

Visitors keep notebooks in their browsers, so a name that a notebook has used must go on working.
"""

from pathlib import Path

from . import text
from .charts import bars, grid, lines, points
from .devices import label, seconds, sized, start
from .images import pictures
from .samples import activations, landscape, signal

__all__ = [
    "activations",
    "bars",
    "grid",
    "label",
    "landscape",
    "lines",
    "pictures",
    "points",
    "seconds",
    "signal",
    "sized",
    "start",
]

text.register()

# The site packs examples/minilm.py into this package. In a checkout it is found where it lies.
__path__.append(str(Path(__file__).resolve().parents[3] / "examples"))
