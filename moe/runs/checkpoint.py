"""One Orbax checkpoint. Arrays are stored under dotted names, free of any library's tree types, and with checksums."""

import contextlib
import glob
import hashlib
import importlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, PyTree, Shaped, UInt32

from moe import sharding
from moe.buckets.mirror import fetch
from moe.errors import Diverged, UsageError, is_out_of_memory, warn
from moe.files import cache_folder
from moe.ops.hashing import mix
from moe.optimizers import averages
from moe.runs.record import (
    Damaged,
    Progress,
    Record,
    StoredArray,
    dtype_of,
    make_record,
    read_record,
    without_random_streams,
)
from moe.runtime import processes

Trees = Mapping[str, PyTree]  # "model" and "optimizer", and under `train.ema_decay` "average".
_Leaf = jax.Array | jax.ShapeDtypeStruct


class Restored(NamedTuple):
    trees: Trees
    progress: Progress


class Checksum(NamedTuple):
    value: int
    finite: bool


@jax.jit
def _checksum_on_device(x: Shaped[Array, "..."]) -> tuple[UInt32[Array, ""], Bool[Array, ""]]:
    """Each device sums its own shards, and the result is the same on any mesh."""

    def fold(x: Array) -> tuple[Array, Array]:
        bits = x if x.dtype == bool else lax.bitcast_convert_type(x, f"uint{8 * min(4, x.dtype.itemsize)}")
        place = jnp.ones(bits.shape, jnp.uint32)
        for axis in range(bits.ndim):
            stride = jnp.uint32(math.prod(bits.shape[axis + 1 :]) % 2**32)
            place += lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * stride
        # Integers wrap, so their sum does not depend on the order.
        return mix(bits.astype(jnp.uint32) ^ mix(place)).sum(dtype=jnp.uint32), jnp.isfinite(x).all()

    return sharding.with_auto_axes(fold, jax.P())(x)


def checksum(x: Shaped[Array, "..."]) -> Checksum:
    """Returns a sum that any change to one 32-bit word changes. Other damage goes unseen once in 2**32 times."""
    value, finite = jax.device_get(_checksum_on_device(x))
    return Checksum(int(value), bool(finite))


def orbax() -> ModuleType:
    """Imports Orbax, which takes seconds that many commands need not spend."""
    return importlib.import_module("orbax.checkpoint").v1


def _is_key(x: _Leaf) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _named(tree: PyTree) -> dict[str, _Leaf]:
    """Returns the arrays under their variables' names. A variable that an optimizer masks out holds none."""
    named = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=sharding.is_variable):
        for inner, leaf in jax.tree.leaves_with_path(node):
            named[jax.tree_util.keystr((*path, *inner[1:]), simple=True, separator=".")] = leaf
    return named


def _to_stored(tree: PyTree) -> dict[str, _Leaf]:
    """Returns the arrays as Orbax takes them: random keys as their bits, and none without elements."""

    def stored(x: _Leaf) -> _Leaf:
        if not _is_key(x):
            return x
        if isinstance(x, jax.Array):
            return jax.random.key_data(x)
        return jax.ShapeDtypeStruct(jax.eval_shape(jax.random.key_data, x).shape, "uint32", sharding=x.sharding)

    return {name: stored(x) for name, x in _named(tree).items() if x.size}


def _from_stored(stored: Mapping[str, jax.Array], like: PyTree) -> PyTree:
    def leaf(name: str, x: _Leaf) -> jax.Array:
        if not x.size:
            return jax.numpy.zeros(x.shape, x.dtype, device=x.sharding)
        return jax.random.wrap_key_data(stored[name]) if _is_key(x) else stored[name]

    leaves = [leaf(name, x) for name, x in _named(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _not_empty(stored: Mapping[str, dict[str, _Leaf]]) -> dict[str, dict[str, _Leaf]]:
    """Leaves out an optimizer without state, since Orbax refuses an empty tree."""
    return {tree: named for tree, named in stored.items() if named}


def _type(x: _Leaf) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _for_orbax(path: Path) -> Path:
    """Returns a link in place of a path like `run[1]`, which Orbax would take for a pattern."""
    if glob.escape(str(path)) == str(path):
        return path
    # Not in a temporary folder, since all processes of a save must give Orbax the same path.
    link = cache_folder() / "links" / hashlib.sha256(bytes(path.parent)).hexdigest()[:16]
    link.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(path.parent)
    return link / path.name


def _untrained(model: PyTree) -> set[str]:
    nodes = nnx.to_flat_state(model) if isinstance(model, nnx.State) else ()
    return {".".join(map(str, path)) for path, node in nodes if not isinstance(node, nnx.Param)}


def save(path: Path, trees: Trees, progress: Progress) -> Callable[[], object]:
    """Starts the writing, and returns a function that waits for it."""
    stored = {name: _to_stored(tree) for name, tree in trees.items()}
    arrays: dict[str, dict[str, StoredArray]] = {name: {} for name in stored}
    untrained = _untrained(trees["model"])
    for tree, named in stored.items():
        for name, x in named.items():
            assert isinstance(x, jax.Array)
            value, finite = checksum(x)
            # Optax starts a best loss at infinity, and a user's model may keep a mask of them.
            if not finite and (x.ndim if tree == "optimizer" else name not in untrained):
                raise Diverged(f"Training diverged by step {path.name}: {tree} {name} is not finite.")
            arrays[tree][name] = StoredArray(type=_type(x), checksum=value)
    record = make_record(int(path.name), progress, arrays)
    return orbax().save_checkpointables_async(_for_orbax(path), _not_empty(stored), custom_metadata=record).result


def restore(path: Path, abstract: Trees) -> Restored:
    """Reads a checkpoint with the shardings of `abstract`, which may leave random streams out.

    If it asks for no optimizer, the weights are those to evaluate.
    """
    wanted = {name: _to_stored(tree) for name, tree in abstract.items()}
    record = _agreed_record(path)
    if wrong := [line for tree, named in wanted.items() for line in _misfits(record["arrays"].get(tree, {}), named)]:
        listed = wrong if len(wrong) <= 5 else [*wrong[:5], "and more"]
        raise UsageError(f"{path} does not fit the config: {'; '.join(listed)}.")
    if is_for_evaluation := "optimizer" not in wanted:
        wanted = _needed_for_averages(path, record, wanted["model"])
    fetch(path, without=["optimizer"] if is_for_evaluation else [])
    stored = _load(path, _not_empty(wanted))
    for tree, named in _not_empty(wanted).items():
        for name in sorted(named):
            if checksum(stored[tree][name]).value != record["arrays"][tree][name]["checksum"]:
                raise Damaged(f"{path} is damaged: the checksum of {tree} {name} is wrong")
    if is_for_evaluation:
        stored = {"model": averages.averaged(stored)}
    trees = {name: _from_stored(stored.get(name, {}), like) for name, like in abstract.items()}
    return Restored(trees, record["progress"])


def _needed_for_averages(path: Path, record: Record, weights: dict[str, _Leaf]) -> dict[str, dict[str, _Leaf]]:
    """Returns the arrays that the weights to evaluate are made of, by tree."""
    if moving := averages.moving_average_of(record["arrays"].get("average", {})):
        return {
            "model": {name: x for name, x in weights.items() if name not in moving},
            "average": {averages.IN_MOVING_AVERAGE + name: x for name, x in weights.items() if name in moving},
        }
    stored, needed = record["arrays"].get("optimizer", {}), {}
    for name, (z, b1) in averages.averaged_by(weights, stored).items():
        layout = weights[name].sharding
        whole = jax.NamedSharding(layout.mesh, jax.P())  # type: ignore[union-attr]
        needed[z] = jax.ShapeDtypeStruct(weights[name].shape, dtype_of(stored[z]), sharding=layout)
        needed[b1] = jax.ShapeDtypeStruct((), dtype_of(stored[b1]), sharding=whole)
    if needed and not fetch(path / "optimizer").exists():
        warn(f"{path} has lost its optimizer, which held the average. These are the weights that took the gradients.")
        return {"model": weights}
    return {"model": weights, "optimizer": dict(needed)}


def for_evaluation(weights: PyTree, optimizer: PyTree, average: PyTree = None) -> PyTree:
    """Returns the weights as a reader of their checkpoint would get them."""
    trees = {"model": _named(weights), "optimizer": _named(optimizer), "average": _named(average)}
    named = averages.averaged(trees)  # type: ignore[arg-type]
    return jax.tree.unflatten(jax.tree.structure(weights), named.values())


def _misfits(saved: Mapping[str, StoredArray], wanted: Mapping[str, _Leaf]) -> list[str]:
    lines = []
    for name in {**without_random_streams(saved), **wanted}:
        was = saved[name]["type"] if name in saved else "absent"
        now = _type(wanted[name]) if name in wanted else "absent"
        if was != now:
            lines.append(f"{name} was {was} and is {now}")
    return lines


def _raise_everywhere(problem: str | None) -> None:
    """Raises any process's damage in all of them, so that all turn to the same step."""
    if problem := next(filter(None, processes.gather(problem)), None):
        raise Damaged(problem)


def _agreed_record(path: Path) -> Record:
    problem = None
    try:
        record = read_record(path)
    except Damaged as error:
        problem = str(error)
    _raise_everywhere(problem)
    return record


def _load(path: Path, wanted: Mapping[str, dict[str, _Leaf]]) -> dict[str, dict[str, jax.Array]]:
    me = jax.process_index()
    context = orbax().Context()
    context.pytree.loading.partial_load = True
    # Each process reads by itself, or one that fails would leave the others at Orbax's barrier.
    context.multiprocessing.primary_host = me
    context.multiprocessing.active_processes = {me}
    context.multiprocessing.barrier_sync_key_prefix = f"alone-{me}"
    problem = None
    try:
        with context:
            stored = orbax().load_checkpointables(_for_orbax(path), wanted)
    except Exception as error:
        cause = error.__cause__ or error  # Orbax raises one error for every fault.
        if is_out_of_memory(cause):
            raise
        reason = (str(cause) or repr(cause)).strip().splitlines()[0]
        problem = f"{path} is damaged: {reason[:200]}"
    _raise_everywhere(problem)
    return stored
