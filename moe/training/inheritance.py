"""The keys that a config leaves to `init_from` or `branch_from`."""

import fnmatch
import itertools
import json
import os
import shlex
from pathlib import Path

from moe.buckets.mirror import address
from moe.config.capacity import after_trunk, as_written, capacity_in
from moe.config.keys import Policy, Tree, flatten
from moe.config.loading import to_config
from moe.config.overrides import Changes, gives_length, with_keys
from moe.config.parts import imported_by_run
from moe.config.schema import Config, DataConfig, keys_with
from moe.data import special_tokens
from moe.data.finding import default_folder
from moe.data.special_tokens import AUTO
from moe.data.tokenizer import BPE, BYTES, read_tokenizer
from moe.errors import UsageError
from moe.runs.folder import RunFolder
from moe.sources.warm_start import find_init_from, inherited_keys
from moe.training.branch import find_trunk


def from_source(config: Config) -> Config:
    """Returns the config with the `model` keys of `init_from`, its tokenizer, and its start and end tokens."""
    theirs: Config
    if own := _under_way(config, "init_from"):
        theirs, tokenizer, folder = own.config(), own.tokenizer_file, own.path
    else:
        source = find_init_from(config)
        theirs, tokenizer, folder = source.config, source.tokenizer_file, source.folder
    given = config.model_dump(exclude_unset=True)
    merged = _overlaid({"model": inherited_keys(theirs, config)}, given)
    if config.data.tokenizer is None and tokenizer:
        merged = with_keys(merged, [("data.tokenizer", address(tokenizer))])
    if not tokenizer and config.data.chat_template is None and (template := folder / "chat_template.jinja").is_file():
        merged = with_keys(merged, [("data.chat_template", address(template))])  # Bytes have no folder to look in.
    merged = with_keys(merged, _special_tokens(config, folder, tokenizer))
    if (folder / "run.json").exists():
        merged = _overlaid({"data": _split_of(RunFolder(folder), config.data)}, merged)
    return _without_unnamed_code(to_config(merged), config, "init_from")


def _split_of(run: RunFolder, data: DataConfig) -> Tree:
    """Returns the keys that hold out what `run` did, on data that it had too, so that their losses compare."""

    def places(data: DataConfig) -> set[Path]:
        named = [keys.get("path", str(default_folder())) for keys in data.trained_on.values() if "source" not in keys]
        paths = (path for each in named for path in ([each] if isinstance(each, str) else each))
        return {Path(os.path.expanduser(path)).resolve() for path in paths}  # noqa: PTH111

    def covers(place: Path, other: Path) -> bool:
        return other.is_relative_to(place) or fnmatch.fnmatchcase(str(other), str(place))

    theirs = run.config().data
    pairs = itertools.product(places(theirs), places(data))
    is_same = places(theirs) == places(data) != set()
    functions = [{keys["source"] for keys in own.functions.values()} for own in (theirs, data)]
    # Version 2 was the last to split by position.
    keys: Tree = {"version": 2} if is_same and not theirs.rules.splits_by_content else {}
    if data.model_fields_set & {"val_fraction", "val_path"}:
        return keys
    if is_same or functions[0] & functions[1] or any(covers(*pair) or covers(*pair[::-1]) for pair in pairs):
        keys["val_fraction"] = theirs.val_fraction
    return keys | ({"val_path": theirs.val_path} if is_same else {})


def _special_tokens(config: Config, source: Path, tokenizer: Path | None) -> Changes:
    """Returns the start and end tokens that the source declares, where the config leaves them open."""
    data = config.data
    has_ids = data.tokenizer not in (BYTES, BPE) and (data.tokenizer or tokenizer)
    if not data.rules.marks_documents or not has_ids or AUTO not in (data.start_token, data.end_token):
        return []
    declared = data.rules.loader.declared_tokens(source, read_tokenizer(tokenizer) if tokenizer else None)
    if declared == special_tokens.SpecialTokens() and tokenizer is None:
        return []
    return [(f"data.{key}", id_) for key, id_ in declared.as_keys().items() if getattr(data, key) == AUTO]


def from_trunk(config: Config) -> Config:
    """Returns the config with its trunk's keys, so that a branch which gives none goes on as the trunk did."""
    own = _under_way(config, "branch_from")
    theirs: Config
    if own and (recorded := own.lineage().get("trunk")):
        folder, theirs, step = own, to_config(recorded["config"]), recorded["step"]
    else:
        trunk = find_trunk(config)
        folder, theirs, step = trunk.run, trunk.run.config(), trunk.step
    given = config.model_dump(exclude_unset=True)
    inherited = {key: value for key, value in flatten(theirs).items() if key not in keys_with(Policy.NOT_FROM_TRUNK)}
    if gives_length((f"train.{name}", value) for name, value in given.get("train", {}).items()):
        inherited = {key: value for key, value in inherited.items() if key not in keys_with(Policy.LENGTH)}
    if theirs.model.moe and _gives_capacity(config):
        inherited["train.capacity_schedule"] = None
        inherited["model.moe.capacity_factor"] = as_written(capacity_in(theirs, step))
    for key in _replaced_data(config):
        inherited[key] = {} if key.endswith("_options") else None
    for key in config.optimizer.model_fields_set & {"weight_decays", "lr_multipliers"}:
        inherited[f"optimizer.{key}"] = {}
    merged = _overlaid(with_keys({}, inherited.items()), given)
    recorded_names = theirs.data.tokenizer, folder.config().data.tokenizer
    if folder.tokenizer_file and _needs_the_copy(merged["data"]["tokenizer"], *recorded_names):
        merged["data"]["tokenizer"] = address(folder.tokenizer_file)
    return after_trunk(_without_unnamed_code(to_config(merged), config, "branch_from"), theirs, step)


def _needs_the_copy(tokenizer: str | None, *recorded: str | None) -> bool:
    """Returns whether only the run's own copy will do: BPE would be trained anew, or a `recorded` file has gone."""
    if tokenizer is None or tokenizer == BPE:
        return tokenizer == BPE
    return tokenizer in recorded and tokenizer.endswith("tokenizer.json") and not Path(tokenizer).expanduser().exists()


def _under_way(config: Config, key: str) -> RunFolder | None:
    """Returns the run's folder if it has a checkpoint. It then has its own copy of the keys."""
    if config.run_dir is None:
        return None
    own = RunFolder(config.run_dir)
    return own if own.checkpoints.progress() and getattr(own.config(), key) == getattr(config, key) else None


def _replaced_data(config: Config) -> list[str]:
    """Returns those of the trunk's `data` keys that the branch replaces whole."""
    data = config.data
    keys = ["data.path", "data.mix"] if data.path or data.mix or data.source else []
    keys += ["data.source", "data.source_options"] if data.path or data.mix else []
    return [*keys, "data.val_sets"] if data.val_sets else keys


def _gives_capacity(config: Config) -> bool:
    """Returns whether the branch sets a capacity, which the trunk's schedule must then not overrule."""
    moe = config.model.moe
    gives_factor = moe is not None and "capacity_factor" in moe.model_fields_set
    return gives_factor or "capacity_schedule" in config.train.model_fields_set


def _overlaid(inherited: Tree, given: Tree) -> Tree:
    """Merges key by key, at any depth. The options of a part that is replaced go with it."""
    changed = {key for key, value in given.items() if value != inherited.get(key)}
    if "type" in changed:  # Another kind of rope_scaling.
        return given
    stale = {f"{key}_options" for key in changed}
    merged = {key: value for key, value in inherited.items() if key not in stale}
    for key, value in given.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _overlaid(merged[key], value) if is_nested else value
    return merged


def _without_unnamed_code(merged: Config, given: Config, source_key: str) -> Config:
    """Refuses code that only another run's folder names, since importing it would run it."""
    for key, _ in imported_by_run(merged):
        if flatten(given).get(key) != (value := flatten(merged)[key]):
            written = value if isinstance(value, str) else shlex.quote(json.dumps(value))
            raise UsageError(f"{source_key} names code to import. If you trust it, set {key}={written} yourself.")
    return merged
