"""What identifies a run of a sweep, and the check that a worker trains on just that."""

import hashlib
import json

from moe.config import parts
from moe.config.schema import Config
from moe.data.dataset import Dataset
from moe.errors import RunError
from moe.sources.source import RunSource
from moe.sources.warm_start import WarmStart
from moe.study.folder import Inputs
from moe.study.own_files import own_files
from moe.training.own_inputs import named_in_options
from moe.training.start import Origin
from moe.training.trackers import TRACKERS

_NOT_BY_VALUE = {"run_dir", "seed", "data", "init_from", "branch_from", "callbacks"}
_IN_WORDS = {
    "data": "The data has",
    "code": "The code that the config names, or a file in its options, has",
    "start": "The first weights have",
}


def _own_callbacks(config: Config) -> dict[str, object]:
    """A user's callback may stop a run. A tracker changes nothing."""
    return {name: options for name, options in config.callbacks.items() if name not in TRACKERS}


def of_start(trunk: RunSource | None, warm_start: WarmStart | None) -> object:
    if trunk is not None:
        return [trunk.step, trunk.identity]
    return None if warm_start is None else warm_start.source.identity


def inputs_of(config: Config, data: Dataset, start: object) -> Inputs:
    imported = [*parts.imported_by_run(config), *(("callbacks", name) for name in _own_callbacks(config))]
    code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in own_files(imported)]
    code += [digest for _, digest in named_in_options(config)]
    sets = {f"val_sets.{name}": own.sha256 for name, own in data.val_sets.items()}
    return Inputs(data=data.hashes | sets, code=code, start=start)


def _without_ragged(config: Config) -> Config:
    """Stored sweeps count it as the default transport, named or not."""
    moe = config.model.moe
    if moe is None or moe.transport != "ragged":
        return config
    model = config.model.model_copy(update={"moe": moe.model_copy(update={"transport": None})})
    return config.model_copy(update={"model": model})


def fingerprint(config: Config, inputs: Inputs, place: str | int | None) -> str:
    """`place` is a trunk's last step, or for a branch its trunk's fingerprint."""
    # Defaults are left out, so that a release which adds a key finds the same runs. Files count by their content.
    keys = _without_ragged(config).model_dump(mode="json", exclude_defaults=True, exclude=_NOT_BY_VALUE)
    if callbacks := _own_callbacks(config):
        keys["callbacks"] = callbacks
    if config.data.rules.marks_documents:
        keys["documents"] = [config.data.version, config.data.start_token, config.data.end_token]
    facts = [keys, inputs["data"], inputs["code"], inputs["start"]]
    if place is not None:
        facts.append(place)
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def check(planned: Inputs, found: Inputs) -> None:
    for name, words in _IN_WORDS.items():
        if dict(planned)[name] != dict(found)[name]:
            raise RunError(f"{words} changed since the sweep began. Start it again, and it redoes what that touches.")


def check_origin(planned: Inputs, config: Config, origin: Origin) -> None:
    """Refuses a run whose inputs are not the planned ones. One that is under way has its first weights behind it."""
    start = of_start(origin.trunk, origin.warm_start) if planned["start"] else None
    check(planned, inputs_of(config, origin.data, start or planned["start"]))
