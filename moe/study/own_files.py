"""The user's own Python files that a run's parts import, directly or through each other."""

import ast
import contextlib
import importlib.util
import inspect
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from moe.config import parts
from moe.config.own_code import is_own


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Those of a module's packages and its own, as far as they exist. Nothing is imported."""
    first, *rest = name.split(".")
    with contextlib.suppress(ValueError):  # A notebook or script has none.
        spec = importlib.util.find_spec(first)
        while spec is not None:
            yield spec
            places = list(spec.submodule_search_locations or ())
            spec = PathFinder.find_spec(f"{spec.name}.{rest.pop(0)}", places) if rest and places else None


def _imports(spec: ModuleSpec) -> Iterator[str]:
    """Also those within functions. `from a import b` may name the module a.b."""
    nodes: Iterable[ast.AST] = ()
    with contextlib.suppress(SyntaxError, ValueError):  # Then it cannot import anything.
        nodes = ast.walk(ast.parse(Path(str(spec.origin)).read_bytes()))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (
                first.value
                for first in node.args[:1]
                if isinstance(first, ast.Constant) and isinstance(first.value, str)
            )


def own_files(imported: Iterable[tuple[str, str]]) -> list[Path]:
    """Each part's file, and then by module name the others that hold anything. `imported` has keys and names."""
    waiting, defining = [], []
    for key, name in imported:
        part = parts.import_part(key, name)
        module = inspect.getmodule(getattr(part, "func", part))
        waiting += [parts.module_of(name), getattr(module, "__name__", "")]
        defining += [Path(file)] if (file := getattr(module, "__file__", None)) else []
    found: dict[str, Path] = {}
    with parts.working_folder_on_the_path():
        while waiting:
            for spec in _specs(waiting.pop()):
                if spec.name not in found and spec.has_location and is_own(Path(str(spec.origin))):
                    found[spec.name] = Path(str(spec.origin))
                    waiting += _imports(spec)
    return defining + [file for _, file in sorted(found.items()) if file not in defining and file.stat().st_size]
