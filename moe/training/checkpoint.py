"""One Orbax checkpoint. Arrays are stored under dotted names, free of any library's tree types, and with checksums."""

import glob
import hashlib
import json
import logging
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from moe import sharding
from moe.errors import Diverged, UsageError, check_format, is_out_of_memory
from moe.files import read_json
from moe.training import processes
from moe.training.checksums import checksum

FORMAT_VERSION = 1
MARKER = "_CHECKPOINT_METADATA"

_links: list[tempfile.TemporaryDirectory[str]] = []


class Damaged(UsageError):
    """A checkpoint is not as it was written."""


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _names(tree: Any) -> list[str]:
    variables = jax.tree.leaves_with_path(tree, is_leaf=sharding.is_variable)
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in variables]


def _to_stored(tree: Any) -> dict[str, Any]:
    def stored(x: Any) -> Any:
        if not _is_key(x):
            return x
        if isinstance(x, jax.Array):
            return jax.random.key_data(x)
        return jax.ShapeDtypeStruct(jax.eval_shape(jax.random.key_data, x).shape, "uint32", sharding=x.sharding)

    return dict(zip(_names(tree), map(stored, jax.tree.leaves(tree)), strict=True))


def _from_stored(stored: dict[str, jax.Array], like: Any) -> Any:
    pairs = zip(_names(like), jax.tree.leaves(like), strict=True)
    leaves = [jax.random.wrap_key_data(stored[name]) if _is_key(x) else stored[name] for name, x in pairs]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _type(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}"


def shape_of(about: Mapping[str, Any]) -> tuple[int, ...]:
    """Of an array in a record."""
    return tuple(json.loads(about["type"][about["type"].index("[") :]))


def without_random_streams(arrays: Mapping[str, Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Of the arrays in a record. A stream is a pair of uint32 arrays: a user's weights may have either name too."""

    def is_stream(name: str) -> bool:
        owner, _, last = name.rpartition(".")
        types = [arrays.get(f"{owner}.{part}", {}).get("type", "") for part in ("key", "count")]
        return last in ("key", "count") and all(found.startswith("uint32") for found in types)

    return {name: about for name, about in arrays.items() if not is_stream(name)}


def _digest(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps({**record, "digest": None}, sort_keys=True).encode()).hexdigest()


def _for_orbax(path: Path) -> Path:
    """Orbax globs its paths unescaped, and under a name like `run[1]` writes a checkpoint that it cannot load."""
    if glob.escape(str(path)) == str(path):
        return path
    if not _links:
        _links.append(tempfile.TemporaryDirectory(prefix="moe-"))
    link = Path(_links[0].name, hashlib.sha256(bytes(path.parent)).hexdigest()[:16])
    if not link.is_symlink():
        link.symlink_to(path.parent)
    return link / path.name


def save(path: Path, trees: Mapping[str, Any], progress: Mapping[str, Any]) -> Any:
    """Starts the writing, and returns Orbax's handle on it."""
    stored = {name: _to_stored(tree) for name, tree in trees.items()}
    arrays: dict[str, dict[str, Any]] = {name: {} for name in stored}
    for tree, named in stored.items():
        for name, x in named.items():
            value, finite = checksum(x)
            if not finite:
                raise Diverged(f"Training diverged by step {path.name}: {tree} {name} is not finite. It was not saved.")
            arrays[tree][name] = {"type": _type(x), "checksum": value}
    record = {"format_version": FORMAT_VERSION, "step": int(path.name), "progress": progress, "arrays": arrays}
    _hush_abandoned_work()
    return ocp.save_checkpointables_async(
        _for_orbax(path), stored, custom_metadata=record | {"digest": _digest(record)}
    )


def read_record(path: Path) -> dict[str, Any]:
    """What `save` noted beside the arrays: `step`, `progress`, and under `arrays` each one's type and checksum."""
    try:
        record = dict(read_json(path / MARKER)["custom_metadata"])
        version = record["format_version"]
    except (UsageError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged: its {MARKER} is missing or unreadable") from error
    # Every version keeps this digest, so that a flipped bit is not taken for a newer format.
    if record.get("digest") != _digest(record):
        raise Damaged(f"{path} is damaged: its {MARKER} has changed")
    check_format(version, FORMAT_VERSION, path)
    if record["step"] != int(path.name):
        raise Damaged(f"{path} is misnamed: it holds step {record['step']}")
    return record


def _misfits(record: Mapping[str, Any], tree: str, abstract: Any) -> list[str]:
    """How the arrays that were saved differ from those of `abstract`, which may leave random streams out."""
    saved = {name: about["type"] for name, about in record["arrays"][tree].items()}
    wanted = {name: _type(x) for name, x in _to_stored(abstract).items()}
    weights = without_random_streams(record["arrays"][tree])
    return [
        f"{name} was {saved.get(name, 'absent')} and is {wanted.get(name, 'absent')}"
        for name in saved | wanted
        if saved.get(name) != wanted.get(name) and (name in wanted or name in weights)
    ]


def _hush_abandoned_work() -> None:
    """At its first failed read or write, Orbax closes its event loop on the others, and each then prints a traceback.

    They do so from other threads, before the failure reaches us, so this must come before the work starts.
    """

    def hook(unraisable: Any, others: Any = sys.unraisablehook) -> None:
        files = [frame.filename for frame in traceback.extract_tb(unraisable.exc_traceback)]
        if str(unraisable.exc_value) != "Event loop is closed" and not any("orbax" in file for file in files):
            others(unraisable)

    if getattr(sys.unraisablehook, "__module__", None) != __name__:
        sys.unraisablehook = hook
        logging.getLogger("asyncio").addFilter(
            lambda record: not re.search("orbax|tensorstore|OCDBT", record.getMessage())
        )
    warnings.filterwarnings("ignore", r"coroutine '(Store\.|_?read_|.*serialize).* was never awaited")


def _everywhere(problem: str | None) -> None:
    """Damage may show in one process's shards alone, and all must turn to the same step."""
    if problem := next(filter(None, processes.gather(problem)), None):
        raise Damaged(problem)


def restore(path: Path, abstract: Mapping[str, Any]) -> dict[str, Any]:
    """The named trees, with the shardings of the abstract ones, and the `progress` that was saved with them."""
    problem = None
    try:
        record = read_record(path)
    except Damaged as error:
        problem = str(error)
    _everywhere(problem)
    if wrong := [line for tree in abstract for line in _misfits(record, tree, abstract[tree])]:
        raise UsageError(f"{path} does not fit the config: {'; '.join(wrong[:5])}{'; and more' * (len(wrong) > 5)}.")

    _hush_abandoned_work()
    context, me = ocp.Context(), jax.process_index()
    context.pytree.loading.partial_load = True
    # Each process reads by itself, or one that fails would leave the others at Orbax's barrier.
    context.multiprocessing.primary_host, context.multiprocessing.active_processes = me, {me}
    context.multiprocessing.barrier_sync_key_prefix = f"alone-{me}"
    try:
        with context:
            stored = ocp.load_checkpointables(_for_orbax(path), {name: _to_stored(t) for name, t in abstract.items()})
    except Exception as error:
        # Orbax raises one error for every fault, with the reason as its cause.
        if is_out_of_memory(cause := error.__cause__ or error):
            raise
        problem = f"{path} is damaged: {(str(cause) or repr(cause)).strip().splitlines()[0][:200]}"
    _everywhere(problem)
    for tree, named in ((tree, stored[tree]) for tree in abstract):
        for name in sorted(named):
            if checksum(named[name]).value != record["arrays"][tree][name]["checksum"]:
                raise Damaged(f"{path} is damaged: the checksum of {tree} {name} is wrong")
    trees = {name: _from_stored(stored[name], like) for name, like in abstract.items()}
    return trees | {"progress": record["progress"]}
