"""The fingerprint of a sweep's run, and the check that a worker trains on the inputs that it covers."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from pathlib import Path

from moe.config import own_files, parts
from moe.config.schema import Config
from moe.data.dataset import Dataset
from moe.errors import RunError
from moe.sources.source import RunSource
from moe.sources.warm_start import WarmStart
from moe.study.folder import Inputs
from moe.training.own_inputs import named_in_layer_options, named_in_options
from moe.training.start import Origin
from moe.training.trackers import TRACKERS

_NOT_BY_VALUE = {"run_dir", "seed", "data", "init_from", "branch_from", "callbacks"}
_IN_WORDS = {
    "data": "The data has",
    "code": "The code that the config names, or a file in its options, has",
    "start": "The first weights have",
}


def _own_files(imported: Iterable[tuple[str, str]]) -> list[tuple[str, Path]]:
    """Returns the module and file of each (key, module:name), and then the user's others that those import."""
    names, defining = [], []
    for key, name in imported:
        part = parts.import_part(key, name)
        module = inspect.getmodule(getattr(part, "func", part))
        names += [parts.module_of(name), getattr(module, "__name__", "")]
        defining += [(names[-1], Path(file))] if (file := getattr(module, "__file__", None)) else []
    with parts.working_folder_on_the_path():
        found = [(name, Path(str(spec.origin))) for name, spec in own_files.reached_from(names).items()]
    return defining + [(name, file) for name, file in found if file not in dict(defining).values()]


def _own_callbacks(config: Config) -> dict[str, object]:
    """Returns the callbacks that could change a run by stopping it, which a tracker cannot."""
    return {name: options for name, options in config.callbacks.items() if name not in TRACKERS}


def of_start(trunk: RunSource | None, warm_start: WarmStart | None) -> object:
    if trunk is not None:
        return [trunk.step, trunk.identity]
    return None if warm_start is None else warm_start.source.identity


def inputs_of(config: Config, data: Dataset, start: object, first_hashes: dict[str, str] | None = None) -> Inputs:
    """Returns the hashes of a run's inputs.

    Args:
      first_hashes: For each meaning that a module has had in the sweep, the hash of the first file that had it. That
        stands for every later one, so a comment changes nothing. New meanings are added.
    """
    imported = [*parts.imported_by_run(config), *(("callbacks", name) for name in _own_callbacks(config))]
    known = {} if first_hashes is None else first_hashes
    code: list[str] = []
    used = {}
    for name, file in _own_files(imported):
        source = file.read_bytes()
        meaning = own_files.meaning(name, source)
        used[meaning] = known.setdefault(meaning, hashlib.sha256(source).hexdigest() if source else "")
        code += filter(None, [used[meaning]])  # Stored fingerprints leave empty files out.
    code += [digest for _, digest in named_in_options(config)]
    for name, digest in named_in_layer_options(config):  # Each counts once it differs from what the sweep first saw.
        used[name] = known.setdefault(name, digest)
        code += [digest] if digest != used[name] else []
    sets = {f"val_sets.{name}": own.sha256 for name, own in data.val_sets.items()}
    return Inputs(data=data.hashes | sets, code=code, start=start, first_hashes=used)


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


def check(planned: Inputs, config: Config, data: Dataset, start: object = None) -> None:
    found = inputs_of(config, data, start or planned["start"], dict(planned["first_hashes"]))
    for name, words in _IN_WORDS.items():
        if dict(planned)[name] != dict(found)[name]:
            raise RunError(f"{words} changed since the sweep began. Start it again, and it redoes what that touches.")


def check_origin(planned: Inputs, config: Config, origin: Origin) -> None:
    """Refuses a run whose inputs are not the planned ones. One that is under way has its first weights behind it."""
    start = of_start(origin.trunk, origin.warm_start) if planned["start"] else None
    check(planned, config, origin.data, start)
