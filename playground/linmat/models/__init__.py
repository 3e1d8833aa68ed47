"""Language models of the Llama family: load one, pack it, and have it answer."""

from ..core.errors import DownloadError
from .loading import load, load_async
from .model import Model
from .quality import divergence, divergence_async
from .stream import Stream
from .tokenizer import Tokenizer

__all__ = ["DownloadError", "Model", "Stream", "Tokenizer", "divergence", "divergence_async", "load", "load_async"]
