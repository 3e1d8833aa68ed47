"""Registers the quantiser with transformers, whichever is imported first. Importing that here would take seconds."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY, _MODELS = "transformers.quantizers.auto", "transformers.modeling_utils"


def is_possible() -> bool:
    """Whether transformers is loaded, in a version that takes other libraries' quantisers."""
    return hasattr(sys.modules.get(_REGISTRY), "register_quantizer")


def pretrained() -> Any:
    """The module that registers itself. It builds on `quantize`, which in turn tells it of each model."""
    return importlib.import_module("linmat.torch.pretrained")


def _join(module: ModuleType | None) -> None:
    """`module` is one of those two, once it is loaded. The second imports the first."""
    if is_possible():
        ours = pretrained()
        if module is not None and module.__name__ == _MODELS:
            ours.adopt_when_saved(module.PreTrainedModel)


class _AfterLoading:
    """A finder that leaves the finding to the others, and only adds a step to the loading of those two."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in (_REGISTRY, _MODELS):
            return None
        others = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, _AfterLoading)
        )
        spec: Any = next(filter(None, others), None)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_register(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name:
                _join(module)

        spec.loader.exec_module = load_and_register
        found: ModuleSpec = spec
        return found


def register() -> None:
    models = sys.modules.get(_MODELS)
    _join(models if hasattr(models, "PreTrainedModel") else None)
    if models is None:
        sys.meta_path.insert(0, _AfterLoading())
