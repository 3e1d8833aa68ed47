"""Registers the quantiser with transformers, whichever is imported first. Importing that here would take seconds."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def pretrained() -> Any:
    """The module that registers itself. It builds on `quantize`, which in turn tells it of each model."""
    return importlib.import_module("linmat.torch.pretrained")


class _AfterRegistry:
    """A finder that leaves the finding to the others, and only adds a step to the registry's loading."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        others = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, _AfterRegistry)
        )
        spec: Any = next(filter(None, others), None)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_register(module: ModuleType) -> None:
            load(module)
            if module.__name__ == _REGISTRY and hasattr(module, "register_quantizer"):
                pretrained()

        spec.loader.exec_module = load_and_register
        found: ModuleSpec = spec
        return found


def register() -> None:
    if hasattr(sys.modules.get(_REGISTRY), "register_quantizer"):
        pretrained()
    else:
        sys.meta_path.insert(0, _AfterRegistry())
