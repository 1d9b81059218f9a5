"""How runs differ: in their config keys, and in what they were made from."""

import hashlib
import json
import re
from collections.abc import Sequence

from moe.config.keys import Policy, Tree, flatten
from moe.config.loading import to_config
from moe.config.overrides import dotted
from moe.config.schema import Config, function_of, keys_with
from moe.runtime import versions
from moe.study.results import Run

_MACHINE = keys_with(Policy.RESUME) & keys_with(Policy.NOT_FROM_SOURCE)
_BOOKKEEPING = (
    *("run_dir", "seed", "callbacks", "checkpoint.", "mesh.", "data.val_sets"),
    *("train.log_every", "train.log_blocks", "train.eval_every", "train.sample_tokens", "train.profile_steps"),
    *("train.check_kernels", "train.compilation_cache", "train.max_skips_in_a_row"),
)
_BESIDE_THE_HASHES = ("data.version", "data.start_token", "data.end_token")
_STEP = re.compile(r"/checkpoints/\d+$")
_FIRST_WEIGHTS = "first weights"


def _keys(config: Config) -> Tree:
    """Returns a config's dotted keys, with each option of a part as a key of its own."""
    keys: Tree = {}
    for key, value in flatten(config).items():
        keys |= dict(dotted(value, f"{key}.")) if key.endswith("options") else {key: value}
    return keys


def varied_keys(configs: Sequence[Config]) -> list[str]:
    """Returns the keys whose values differ. A dense model has no say in those of experts."""
    keys = list(map(_keys, configs))

    def varies(key: str) -> bool:
        is_of_experts = f"{key}.".startswith("model.moe.")
        return len({repr(own.get(key)) for own in keys if not (is_of_experts and "model.moe" in own)}) > 1

    return list(filter(varies, dict.fromkeys(key for own in keys for key in own)))


def cell(config: Config, key: str) -> object:
    """Returns a key's value for a table. The key may lie inside any mapping, as the weight of a source does."""
    value: object = config.model_dump(mode="json")
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    value = versions.shareable(key, value)
    return json.dumps(value) if isinstance(value, dict | list) else value


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _deciding(config: Config) -> Tree:
    """Returns the keys that can change a result by more than rounding."""
    return {
        key: value for key, value in flatten(config).items() if not (key in _MACHINE or key.startswith(_BOOKKEEPING))
    }


def inputs(run: Run) -> dict[str, str]:
    """Returns what a run was made from beside its keys, mostly as digests, each under a name for a reader."""
    found = {
        "data (hash)": run.hashes.get("sha256", "")[:12],
        "held-out data (hash)": run.hashes.get("held_out_sha256", "")[:12],
    }
    if code := run.lineage.get("code"):
        # A function's second digest covers its whole file, of which the run may use little.
        found["own code (hash)"] = _digest({name: own.split()[0] for name, own in code.items() if name != "Python"})
    if optimizer := run.lineage.get("optimizer"):
        found["optimizer from Python (hash)"] = optimizer[:12]
    if trunk := run.lineage.get("trunk"):  # Each seed has a trunk of its own, so that counts by its keys.
        found["trunk (hash)"] = f"{_digest(_deciding(to_config(trunk['config'])))} at step {trunk['step']}"
    if run.start and _STEP.search(place := run.start["keys"].get("init_from", "")):  # That run may have trained on.
        found[_FIRST_WEIGHTS] = place.removeprefix(f"{run.start['working_folder']}/")
    return found


def recipe(run: Run) -> str:
    """Returns a digest that runs share if they differ in nothing but their seed, their machine and their logs."""
    keys, found = _deciding(run.config), inputs(run)
    if _FIRST_WEIGHTS in found:  # A repeat names the step, where the run itself may name only the folder.
        del keys["init_from"]
    if run.hashes:  # Files then count by their content, wherever they lay.
        keys = {key: value for key, value in keys.items() if not key.startswith("data.") or key in _BESIDE_THE_HASHES}
        keys["data"] = [(function_of(own), own.get("weight")) for own in run.config.data.trained_on.values()]
        del keys["branch_from"]
    return _digest([keys, found])
