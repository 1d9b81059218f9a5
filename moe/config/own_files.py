"""The user's own Python files: which of them a module imports, what they mean, and what they held when imported."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import moe

_INSTALLED = {"site-packages", "dist-packages"}


@functools.cache
def is_own(file: str) -> bool:
    """Says whether a file is the user's: neither installed, nor ours, nor Python's."""
    if not _INSTALLED.isdisjoint(file.split("/")):
        return False
    return not any(Path(file).is_relative_to(Path(str(module.__file__)).parent) for module in (moe, inspect))


def _parsed(source: bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _counts(child: object, parent: ast.AST) -> bool:
    """Returns False for a docstring, for `pass`, and for the empty text that some Pythons put in an f-string."""
    if isinstance(parent, ast.JoinedStr) and isinstance(child, ast.Constant):
        return child.value != ""
    return not (isinstance(child, ast.Pass) or (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)))


def _outline(tree: ast.AST) -> Iterator[object]:
    """Yields each node and field. Unlike `ast.dump`, it skips empty fields, of which each Python adds some."""
    nodes = [tree]
    for node in nodes:
        yield type(node).__name__
        for field, value in sorted(ast.iter_fields(node)):
            children = [own for own in (value if isinstance(value, list) else [value]) if _counts(own, node)]
            if children and value is not None and field != "kind":  # That is the u of u"text".
                yield field, [() if isinstance(own, ast.AST) else own for own in children]
                nodes += [own for own in children if isinstance(own, ast.AST)]


def meaning(name: str, source: bytes) -> str:
    """Returns a hash of a module that comments, docstrings, layout and the version of Python leave as it is."""
    tree = _parsed(source)
    return hashlib.sha256(ascii([name, list(_outline(tree)) if tree else source]).encode()).hexdigest()[:16]


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Yields the specs of a module's packages and its own, as far as they exist. Nothing is imported."""
    first, *rest = name.split(".")
    with contextlib.suppress(ValueError):  # A notebook or script has none.
        spec = importlib.util.find_spec(first)
        while spec is not None:
            yield spec
            package, places = spec.name, list(spec.submodule_search_locations or ())
            # By its last name alone, since a namespace package would look for its parent among the loaded modules.
            if spec := PathFinder.find_spec(rest.pop(0), places) if rest and places else None:
                spec.name = f"{package}.{spec.name}"


@functools.lru_cache(maxsize=1024)
def imports(source: bytes, package: str | None) -> tuple[str, ...]:
    """Returns the names that a module imports, within functions too. `from a import b` may name the module a.b."""
    names: list[str] = []
    for node in ast.walk(tree) if (tree := _parsed(source)) else ():
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and _callee(node).endswith(("import_module", "__import__")):
            texts = (getattr(first, "value", None) for first in node.args[:1])
            names += [text for text in texts if isinstance(text, str)]
    return tuple(names)


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def on_disk(spec: ModuleSpec) -> bytes:
    return Path(str(spec.origin)).read_bytes()


def reached_from(names: Iterable[str], read: Callable[[ModuleSpec], bytes] = on_disk) -> dict[str, ModuleSpec]:
    """Returns the user's modules among these and among all that those import, however deep, sorted by name."""
    waiting, asked, found = set(names), set(), {}
    while waiting:
        asked.add(name := waiting.pop())
        for spec in _specs(name):
            if spec.name not in found and spec.has_location and is_own(str(spec.origin)):
                found[spec.name] = spec
                waiting |= {*imports(read(spec), spec.parent)} - asked
    return dict(sorted(found.items()))


@dataclasses.dataclass
class Imported:
    """A module of the user's, with its file as it was first seen after the import.

    Attributes:
      loader: Each import and reload has a new one.
      postdates_bytecode: Whether the file had been edited since Python wrote its `.pyc`.
    """

    module: ModuleType
    loader: SourceFileLoader
    source: bytes
    postdates_bytecode: bool

    @functools.cached_property
    def _compiled(self) -> dict[str, list[CodeType]]:
        """The file's functions, by qualified name."""
        by_name: dict[str, list[CodeType]] = {}
        with contextlib.suppress(SyntaxError, ValueError):
            codes = [compile(self.source, self.loader.path, "exec", dont_inherit=True)]
            for code in codes:
                by_name.setdefault(code.co_qualname, []).append(code)
                codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        return by_name

    @functools.cached_property
    def _meaning(self) -> str:
        return meaning("", self.source)

    @functools.cached_property
    def is_edited(self) -> bool:
        """Whether the file had changed between the import and then, so that `source` is not what runs."""
        values = list(vars(self.module).values())
        values += [member for value in values if isinstance(value, type) for member in vars(value).values()]
        values += [inspect.getattr_static(value, "__wrapped__", None) for value in values if callable(value)]
        codes = [value.__code__ for value in values if isinstance(value, FunctionType)]
        # A reload keeps the functions that the file has lost, so only those that it still has can tell.
        codes = [code for code in codes if code.co_filename == self.loader.path and code.co_qualname in self._compiled]
        differs = any(code not in self._compiled[code.co_qualname] for code in codes)
        return self.postdates_bytecode or differs or not self._compiled

    def place_of(self, code: CodeType) -> tuple[str, str, int] | None:
        """Returns the file's meaning and which of its functions this is, or None if it is none of them."""
        namesakes = self._compiled.get(code.co_qualname, [])
        return (self._meaning, code.co_qualname, namesakes.index(code)) if code in namesakes else None


def _postdates_bytecode(module: ModuleType, loader: SourceFileLoader) -> bool:
    if sys.dont_write_bytecode or not (cached := getattr(module.__spec__, "cached", None)):
        return False
    try:
        flags, *stamp = struct.unpack_from("<4xIII", loader.get_data(cached))  # The header of PEP 552.
    except (OSError, struct.error):
        return False
    status = Path(loader.path).stat()
    return not flags and stamp != [int(status.st_mtime) % 2**32, status.st_size]


_seen: dict[str, Imported] = {}


def imported() -> dict[str, Imported]:
    """Returns the user's loaded modules by name. It reads each file once, so call it soon after an import."""
    found = {}
    for name, module in list(sys.modules.items()):
        loader = getattr(module, "__loader__", None) if type(module) is ModuleType else None
        if type(loader) is not SourceFileLoader or not loader.path.endswith(".py") or not is_own(loader.path):
            continue
        with contextlib.suppress(OSError):  # The file is gone.
            if name not in _seen or _seen[name].loader is not loader:
                _seen[name] = Imported(
                    module, loader, loader.get_data(loader.path), _postdates_bytecode(module, loader)
                )
            found[name] = _seen[name]
    return found
