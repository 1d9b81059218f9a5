"""Digests of the user's own code behind a run, by which a later call sees that it was edited."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import moe
from moe.config import parts

_INSTALLED = {"site-packages", "dist-packages"}


def is_own(file: Path) -> bool:
    """Says whether a file is the user's: neither installed, nor ours, nor Python's."""
    ours, standard = (Path(str(module.__file__)).parent for module in (moe, ast))
    return not (_INSTALLED & set(file.parts) or file.is_relative_to(ours) or file.is_relative_to(standard))


def _is_in_own_module(value: object) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    return name == "__main__" or (file is not None and is_own(Path(file)))


def _is_setting(value: object) -> bool:
    """A list or a set is more often a log that the code fills."""
    if isinstance(value, dict | tuple):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _meaning(function: FunctionType) -> list[object]:
    """Returns its syntax, without comments, docstrings and layout, in a form that all versions of Python share."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # Typed at a prompt, or a lambda in the middle of a statement.
        codes = _nested(function.__code__)
        return [(own.co_code, own.co_names, list(filter(_is_setting, own.co_consts))) for own in codes]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return [
        (type(node).__name__, [own for _, own in ast.iter_fields(node) if isinstance(own, int | float | str)])
        for node in ast.walk(tree)
    ]


def _used_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yields the globals that it names, what it closes over, its defaults, and what it takes from own modules."""
    names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
    modules = [own for name in names if isinstance(own := function.__globals__.get(name), ModuleType)]
    modules += [sys.modules[name] for name in names if name in sys.modules]  # Imported within the function.
    for space in (function.__globals__, *map(vars, filter(_is_in_own_module, modules))):
        yield from ((f"{space['__name__']}.{name}", space[name]) for name in names if name in space)
    own = f"{function.__module__}.{function.__qualname__}"
    yield from ((f"{own}.{name}", value) for name, value in inspect.getclosurevars(function).nonlocals.items())
    yield from ((f"{own}.{name}", each.default) for name, each in inspect.signature(function).parameters.items())


def _is_written(member: object) -> bool:
    """Libraries add methods to a class too, and those change with their versions."""
    return isinstance(member, FunctionType) and _is_in_own_module(member) and member.__code__.co_filename != "<string>"


def _definitions(name: str, value: object, seen: set[int], *, is_named: bool = False) -> Iterator[tuple[str, object]]:
    """Yields each function and setting that `value` rests on, after its name. A part counts wherever it lies."""
    if _is_setting(value):
        yield name, value
        return
    for wrapper in ("func", "fget", "__func__", "__wrapped__"):  # Of partials, properties, methods and decorators.
        if not isinstance(value, ModuleType) and callable(inner := getattr(value, wrapper, None)):
            yield from _definitions(name, inner, seen, is_named=is_named)
            return
    if id(value) in seen or isinstance(value, ModuleType) or not (is_named or _is_in_own_module(value)):
        return
    seen.add(id(value))
    used: Iterable[tuple[str, object]]
    if isinstance(value, FunctionType):
        yield name, _meaning(value)
        used = _used_by(value)
    elif inspect.isclass(value):
        members = {key: own for key, own in vars(value).items() if key[0] != "_" or _is_written(own)}
        methods = sorted(key for key, own in members.items() if _is_written(own))
        yield name, ([base.__name__ for base in value.__bases__], methods)
        used = [(f"{name}.{key}", own) for key, own in members.items()]
        used += [(base.__name__, base) for base in value.__bases__]
    else:
        used = [(name, type(value))]
    for inner_name, inner in used:
        yield from _definitions(inner_name, inner, seen)


def digests(imported: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns one for each function and setting that the parts reach. `imported` has the parts' keys and names."""
    seen: set[int] = set()
    found = (
        definition
        for key, name in imported
        for definition in _definitions(name.replace(":", "."), parts.import_part(key, name), seen, is_named=True)
    )
    return {name: hashlib.sha256(repr(meaning).encode()).hexdigest()[:16] for name, meaning in found}
