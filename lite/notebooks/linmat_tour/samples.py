"""Data for the notebooks that needs no download."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TEXT = "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and watched three fishing boats turn for home."
LAYER = "encoder.layer.0.intermediate.dense"
RECORDING = Path(__file__).with_name("activations.npy")


def activations() -> NDArray[np.float32]:
    """What enters `LAYER` of sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0) for `TEXT`: [tokens, 384].

    tests/e2e/fixtures/make_activations.py recorded it, rounded to float16.
    """
    recorded: NDArray[np.float16] = np.load(RECORDING)
    return recorded.astype(np.float32)


def signal(n: int = 512) -> NDArray[np.float32]:
    """A slow wave, two steps and a pulse."""
    t = np.arange(n) / n
    values = np.sin(3 * np.pi * t) + 0.8 * (t >= 0.25) - 1.2 * (t >= 0.625) + np.exp(-(((t - 0.45) / 0.03) ** 2))
    return np.asarray(values, np.float32)


def landscape(n: int = 256) -> NDArray[np.float32]:
    """A lighthouse at sunset, drawn from formulas, with values from 0 to 1."""
    y, x = (np.mgrid[:n, :n] + 0.5) / n
    sun = np.hypot(x - 0.3, y - 0.44)
    image = np.where(sun < 0.09, 1, 0.25 + 0.7 * y + 0.3 * np.exp(-7 * sun))
    image = np.where(y > 0.56 + 0.03 * np.sin(9 * x) + 0.012 * np.sin(23 * x + 1), 0.36, image)
    glitter = np.exp(-(((x - 0.3) / 0.11) ** 2)) * (1 + np.sin(90 * y**2 + 2 * np.sin(25 * x))) / 2
    image = np.where(y > 0.62, 0.42 - 0.3 * y + 0.6 * glitter, image)
    tower = (abs(x - 0.76) < 0.012 + 0.06 * y) & (y > 0.27) & (y < 0.8)
    image = np.where(tower, np.where(np.sin(42 * y) > 0, 0.92, 0.1), image)
    image = np.where((abs(x - 0.76) < 0.02) & (abs(y - 0.245) < 0.025), 1, image)
    image = np.where((abs(x - 0.76) < y - 0.18) & (y < 0.22), 0.05, image)
    image = np.where(y > 0.73 + 2.2 * (x - 0.8) ** 2 + 0.008 * np.sin(50 * x), 0.03, image)
    return np.clip(image, 0, 1).astype(np.float32)
