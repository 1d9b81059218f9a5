"""Digests of the user's own code behind a run, by which a later call sees that it was edited.

They are taken from the loaded code, since a file may have changed since its import and a notebook has none.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from moe.config import own_files, parts

_TAKES_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")

Named = Iterable[tuple[str, object]]


def _is_in_own_module(value: object) -> bool:
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, FunctionType):  # Its `__module__` may be that of a function which it wraps.
        name = "" if value.__code__.co_filename == "<string>" else value.__globals__.get("__name__", "")
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (file is not None and own_files.is_own(file))


def _is_setting(value: object) -> bool:
    """Returns whether a global is watched for edits. A list or a set is more often a log that the code fills."""
    if isinstance(value, dict | tuple):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)


def _instructions(code: CodeType) -> Iterator[tuple[str, object]]:
    """Yields its operations and those of the functions within it. They hold no comment, docstring or line number."""
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _instructions(each.argval)
        elif each.opname == "KW_NAMES":
            yield each.opname, code.co_consts[each.arg or 0]
        else:
            yield each.opname, sorted(map(repr, each.argval)) if isinstance(each.argval, frozenset) else each.argval


def _used_by(function: FunctionType) -> Named:
    """Yields the globals that it reads, what it takes from own modules, what it closes over, and its defaults."""
    instructions, space = list(_instructions(function.__code__)), function.__globals__

    def names(*operations: str) -> list[str]:
        return sorted({str(name) for operation, name in instructions if operation in operations})

    found = {f"{space.get('__name__')}.{name}": space[name] for name in names("LOAD_GLOBAL") if name in space}
    modules = [*found.values(), *map(sys.modules.get, names("IMPORT_NAME"))]
    for module in modules:
        if isinstance(module, ModuleType) and _is_in_own_module(module):
            taken = {name: vars(module)[name] for name in names(*_TAKES_AN_ATTRIBUTE) if name in vars(module)}
            found |= {f"{module.__name__}.{name}": value for name, value in taken.items()}
            modules += [own for own in taken.values() if isinstance(own, ModuleType) and own not in modules]
    yield from found.items()
    own = f"{function.__module__}.{function.__qualname__}"
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It was never set.
            yield f"{own}.{name}", cell.cell_contents
    yield f"the defaults of {own}", (function.__defaults__, function.__kwdefaults__)


def _held_by(value: object) -> dict[str, object] | None:
    """Returns what a container or a wrapper around functions holds, by the suffix of each one's name."""
    if isinstance(value, dict | tuple):
        return {f"[{key!r}]": own for key, own in (value.items() if isinstance(value, dict) else enumerate(value))}
    if isinstance(value, functools.partial):
        return {"": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, property):
        return {"": value.fget}
    if isinstance(value, MethodType | staticmethod | classmethod):
        return {"": value.__func__}
    if isinstance(value, type) or _is_in_own_module(value) or not callable(value):
        return None
    # A library's wrapper, such as `jax.jit` or `jax.custom_vjp`.
    attributes = getattr(value, "__dict__", {}).items()
    held = {key: own for key, own in attributes if isinstance(own, FunctionType) and _is_in_own_module(own)}
    return {"" if key == "__wrapped__" else f".{key}": own for key, own in held.items()} or None


def _members(kind: type) -> dict[str, object]:
    """Returns what the user wrote in a class. Libraries add to it too, and that changes with their versions."""
    members = {key: own for key, own in vars(kind).items() if key[0] != "_" or key == "_field_defaults"}
    methods = {key: own for key, own in vars(kind).items() if isinstance(own, FunctionType) and _is_in_own_module(own)}
    return members | methods


def _definitions(name: str, value: object, seen: dict[int, object]) -> Named:
    """Yields each function, class and setting that `value` rests on, with its name."""
    if _is_setting(value):
        yield name, value
        return
    if id(value) in seen or isinstance(value, ModuleType):
        return
    used: Named
    if (held := _held_by(value)) is not None:
        used = [(name + suffix, own) for suffix, own in held.items()]
    elif not _is_in_own_module(value):
        if callable(value):  # A library's function counts by its name.
            yield name, getattr(value, "__name__", None)
        return
    elif isinstance(value, FunctionType):
        yield name, value
        used = _used_by(value)
    elif isinstance(value, type):
        members = _members(value)
        methods = sorted(key for key, own in members.items() if _is_in_own_module(own))
        yield name, ([base.__name__ for base in value.__bases__], methods)
        used = [(f"{name}.{key}", own) for key, own in members.items()]
        used += [(base.__name__, base) for base in value.__bases__]
    else:  # Only a dataclass is taken for settings. Another object's attributes may be its state.
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        used = [(name, type(value)), *((f"{name}.{own.name}", getattr(value, own.name, None)) for own in fields)]
    seen[id(value)] = value  # It stays alive, so that nothing else gets its id.
    for inner_name, own in used:
        yield from _definitions(inner_name, own, seen)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def digests(imported: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns one for each definition that the parts reach. `imported` has the parts' keys and names.

    Instructions vary with line breaks and the version of Python. So a function in a file gets a second digest after a
    space, of what the whole file means, and is unchanged if either one is.
    """
    seen: dict[int, object] = {}
    roots = [(name.replace(":", "."), parts.import_part(key, name)) for key, name in imported]
    files, found = own_files.imported() if roots else {}, {}
    for name, value in (definition for root in roots for definition in _definitions(*root, seen)):
        forms = [value]
        if isinstance(value, FunctionType):
            forms = [list(_instructions(value.__code__))]
            if file := files.get(value.__globals__.get("__name__", "")):
                forms += filter(None, [file.place_of(value.__code__)])
        found[name] = " ".join(map(_digest, forms))
    return found


def differ(before: str, now: str) -> bool:
    return set(before.split()).isdisjoint(now.split())
