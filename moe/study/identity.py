"""The fingerprint of a sweep's run, and the check that a worker trains on the inputs that it covers."""

import ast
import contextlib
import hashlib
import importlib.util
import inspect
import json
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from moe.config import parts
from moe.config.own_code import is_own
from moe.config.schema import Config
from moe.data.dataset import Dataset
from moe.errors import RunError
from moe.sources.source import RunSource
from moe.sources.warm_start import WarmStart
from moe.study.folder import Inputs
from moe.training.own_inputs import named_in_options
from moe.training.start import Origin
from moe.training.trackers import TRACKERS

_NOT_BY_VALUE = {"run_dir", "seed", "data", "init_from", "branch_from", "callbacks"}
_IN_WORDS = {
    "data": "The data has",
    "code": "The code that the config names, or a file in its options, has",
    "start": "The first weights have",
}


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Yields the specs of a module's packages and its own, as far as they exist. Nothing is imported."""
    first, *rest = name.split(".")
    with contextlib.suppress(ValueError):  # A notebook or script has none.
        spec = importlib.util.find_spec(first)
        while spec is not None:
            yield spec
            places = list(spec.submodule_search_locations or ())
            spec = PathFinder.find_spec(f"{spec.name}.{rest.pop(0)}", places) if rest and places else None


def _imports(spec: ModuleSpec) -> Iterator[str]:
    """Yields the names that a module imports, within functions too. `from a import b` may name the module a.b."""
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


def _own_files(imported: Iterable[tuple[str, str]]) -> list[Path]:
    """Returns the file of each (key, module:name), and then the user's other files that those import, however deep."""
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


def _own_callbacks(config: Config) -> dict[str, object]:
    """Returns the callbacks that could change a run by stopping it, which a tracker cannot."""
    return {name: options for name, options in config.callbacks.items() if name not in TRACKERS}


def of_start(trunk: RunSource | None, warm_start: WarmStart | None) -> object:
    if trunk is not None:
        return [trunk.step, trunk.identity]
    return None if warm_start is None else warm_start.source.identity


def inputs_of(config: Config, data: Dataset, start: object) -> Inputs:
    imported = [*parts.imported_by_run(config), *(("callbacks", name) for name in _own_callbacks(config))]
    code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in _own_files(imported)]
    code += [digest for _, digest in named_in_options(config)]
    sets = {f"val_sets.{name}": own.sha256 for name, own in data.val_sets.items()}
    return Inputs(data=data.hashes | sets, code=code, start=start)


def _without_ragged(config: Config) -> Config:
    """Returns the config without `transport=ragged`, which stored fingerprints count as the default."""
    moe = config.model.moe
    if moe is None or moe.transport != "ragged":
        return config
    model = config.model.model_copy(update={"moe": moe.model_copy(update={"transport": None})})
    return config.model_copy(update={"model": model})


def fingerprint(config: Config, inputs: Inputs, place: str | int | None) -> str:
    """Returns the hash that names a run's folder. `place` is a trunk's last step, or a branch's trunk's fingerprint."""
    # Defaults are left out, so that a release which adds a key finds the same runs. Files count by their content.
    keys = _without_ragged(config).model_dump(mode="json", exclude_defaults=True, exclude=_NOT_BY_VALUE)
    if callbacks := _own_callbacks(config):
        keys["callbacks"] = callbacks
    if functions := config.data.functions:  # The data's hash covers only a sample of what they return.
        keys["sources"] = [[own["source"], own.get("source_options", {})] for own in functions.values()]
    if config.data.rules.marks_documents:
        keys["documents"] = [config.data.version, config.data.start_token, config.data.end_token]
    facts = [keys, inputs["data"], inputs["code"], inputs["start"]]
    if place is not None:
        facts.append(place)
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def check(planned: Inputs, found: Inputs) -> None:
    for name, words in _IN_WORDS.items():
        if dict(planned)[name] != dict(found)[name]:
            raise RunError(f"{words} changed since the sweep began. Start it again, and it redoes what that touches.")


def check_origin(planned: Inputs, config: Config, origin: Origin) -> None:
    """Refuses a run whose inputs are not the planned ones. One that is under way has its first weights behind it."""
    start = of_start(origin.trunk, origin.warm_start) if planned["start"] else None
    check(planned, inputs_of(config, origin.data, start or planned["start"]))
