"""Models in Hugging Face's format. The libraries of the `hf` extra are imported only when they are used."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moe.hf.writing import save
    from moe.sources.opening import load_hf as load

# Each is imported at its first use, since reading a corpus needs `hub.py` and nothing else of this package.
_HOMES = {"load": ("moe.sources.opening", "load_hf"), "save": ("moe.hf.writing", "save")}

__all__ = ["load", "save"]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'moe.hf' has no attribute {name!r}")
    module, function = _HOMES[name]
    return getattr(importlib.import_module(module), function)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
