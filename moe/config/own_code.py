"""Digests of the user's own code behind a run, by which a later call sees that it was edited."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import moe
from moe.config import parts

_INSTALLED = {"site-packages", "dist-packages"}


def is_own(file: Path) -> bool:
    """Says whether a file is the user's: neither installed, nor ours, nor Python's."""
    ours, standard = (Path(str(module.__file__)).parent for module in (moe, ast))
    return not (_INSTALLED & set(file.parts) or file.is_relative_to(ours) or file.is_relative_to(standard))


def _is_in_own_module(value: object) -> bool:
    defined = value if isinstance(value, FunctionType | type) else type(value)
    name = value.__name__ if isinstance(value, ModuleType) else defined.__module__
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


def _parts_of(value: object) -> dict[str, object] | None:
    """Returns what a container or a wrapper around a function holds, by the suffix of each one's name."""
    if isinstance(value, dict | tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"[{key!r}]": own for key, own in pairs}
    if isinstance(value, functools.partial):
        return {"": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, property):
        return {"": value.fget}
    if isinstance(value, MethodType):
        return {"": value.__func__, ".self": value.__self__}
    # Such as a static method, or a function under `jax.jit`.
    wrapped = value.__func__ if isinstance(value, staticmethod | classmethod) else None
    wrapped = wrapped or inspect.getattr_static(value, "__wrapped__", None)
    return {"": wrapped} if isinstance(wrapped, FunctionType) else None


def _definitions(name: str, value: object, seen: set[int], *, is_named: bool = False) -> Iterator[tuple[str, object]]:
    """Yields each function and setting that `value` rests on, after its name. A part counts wherever it lies."""
    if _is_setting(value):
        yield name, value
        return
    if id(value) in seen or isinstance(value, ModuleType):
        return
    seen.add(id(value))
    if (inner := _parts_of(value)) is not None:
        for suffix, own in inner.items():
            yield from _definitions(name + suffix, own, seen, is_named=is_named and not suffix)
        return
    if not (is_named or _is_in_own_module(value)):
        return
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
    else:  # Only a dataclass is taken for settings. Another object's attributes may be its state.
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        used = [(name, type(value)), *((f"{name}.{own.name}", getattr(value, own.name)) for own in fields)]
    for inner_name, own in used:
        yield from _definitions(inner_name, own, seen)


def digests(imported: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns one for each function and setting that the parts reach. `imported` has the parts' keys and names."""
    seen: set[int] = set()
    found = (
        definition
        for key, name in imported
        for definition in _definitions(name.replace(":", "."), parts.import_part(key, name), seen, is_named=True)
    )
    return {name: hashlib.sha256(repr(meaning).encode()).hexdigest()[:16] for name, meaning in found}
