"""Build and serve linmat's JupyterLite site."""

from pathlib import Path

LITE = Path(__file__).resolve().parent
ROOT = LITE.parent
OUTPUT = LITE / "_output"
CACHE = LITE / ".cache"
NOTEBOOKS = LITE / "notebooks"
WEB = LITE / "web"
FIRST_NOTEBOOK = "01-start-here.ipynb"
