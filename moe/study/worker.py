"""A process that does a sweep's runs: it trains each, then evaluates it at each capacity."""

import contextlib
import functools
import gc
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import filelock
import jax
import jax.numpy as jnp

from moe.config.building import build_mesh
from moe.config.capacity import final_capacity
from moe.config.keys import Tree
from moe.config.models import abstract_model
from moe.config.parts import imported_by_run, importing_late
from moe.config.schema import Config, MeshConfig, ResolvedConfig
from moe.errors import Diverged, RunError, Stopped, UsageError, plain_warnings
from moe.evaluation import tasks
from moe.evaluation.leaks import leak_when_evaluated
from moe.evaluation.scoring import at_capacity, held_out_row, score_held_out
from moe.layers.finding import moe_layers, set_capacity
from moe.layers.loans import EXCHANGE_DEVICES
from moe.layers.moe import MoE
from moe.routing.capacity import Capacity, capacity_name
from moe.runs.folder import Row, RunFolder
from moe.runtime import compilation_cache, processes, setup, versions
from moe.sources.dataset import OpenData, remembering
from moe.sources.opening import load, open_model
from moe.study import identity
from moe.study.folder import Inputs, Tasks, Trunk, read_result, write_result
from moe.study.runner import CLAIM
from moe.training.building import build
from moe.training.callbacks import Callback, Event
from moe.training.trainer import train_resolved

T = TypeVar("T")

_MOST_RUNS = 32  # In one process, since JAX keeps every program that it has compiled.
_COUNTS = ("requested", "kept", "dropped", "requested_by_position", "dropped_by_position")


def sizes(config: Config) -> dict[str, int]:
    """Returns the slots per expert and group, and a layer's receive buffer if eight devices each had this batch.

    Each is the largest of any layer, at the end of training.
    """
    if config.model.moe is None:
        return {}
    model = abstract_model(config.model)
    set_capacity(model, final_capacity(config))
    layers = moe_layers(model)
    batch, seq = config.train.batch_size // config.train.microbatches, config.train.seq_len

    def slots(layer: MoE) -> int:
        return layer.capacity(layer.group_size(batch) * seq, layer.capacity_factor)

    def buffer_bytes(layer: MoE) -> int:
        group = layer.group_size(batch)
        rows = layer.buffers(batch=batch, seq=seq, group=group, capacity=slots(layer), peers=EXCHANGE_DEVICES)
        return rows.receive.tokens * layer.d_routed * jnp.dtype(config.model.dtype).itemsize

    found = {}
    if all(layer.capacity_factor is not None for layer in layers):
        found["slots_per_expert"] = max(map(slots, layers))
    if all(layer.num_experts % EXCHANGE_DEVICES == 0 for layer in layers):
        found["exchange_bytes"] = max(map(buffer_bytes, layers))
    return found


def _leaders(value: T) -> T:
    """Returns the value of the process that writes the files. Another may look before they are there."""
    return processes.gather(value)[0]


def _record(run_dir: Path, result: Tree) -> None:
    if processes.is_leader():
        write_result(run_dir, result)


class _StopAt(Callback):
    def __init__(self, step: int) -> None:
        self._step = step

    def on_step(self, event: Event) -> None:
        if event.step >= self._step:
            event.stop()


def _grow(trunk: Trunk, mesh: MeshConfig) -> None:
    """Trains what is left of a trunk. If another run is doing that, it waits."""
    with contextlib.ExitStack() as stack:
        if processes.is_leader():
            trunk.run_dir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(trunk.run_dir / CLAIM))
        if not _leaders(trunk.checkpoint.exists() or RunFolder(trunk.run_dir).summary() is not None):
            train_resolved(
                trunk.config.model_copy(update={"mesh": mesh}),
                [_StopAt(trunk.step)],
                check=functools.partial(identity.check_origin, trunk.inputs, trunk.config),
            )


def _on_its_trunk(config: ResolvedConfig, trunk: Trunk) -> ResolvedConfig:
    """Returns the config as a branch of the trunk. The first run to need that trains it, and any other waits."""
    if RunFolder(str(config.run_dir)).checkpoints.exist():
        return config.model_copy(update={"branch_from": None})
    _grow(trunk, config.mesh)
    if not _leaders(trunk.checkpoint.exists()):
        raise RunError(
            f"The trunk {trunk.run_dir} has ended without a checkpoint of step {trunk.step}. If a callback stopped it, "
            "give the sweep trunk: {callbacks: {}}. Otherwise delete that folder."
        )
    return config.model_copy(update={"branch_from": str(trunk.checkpoint)})


def _summary(config: ResolvedConfig, inputs: Inputs, trunk: Trunk | None, open_data: OpenData) -> Row:
    folder = RunFolder(str(config.run_dir))
    if _leaders(folder.summary()) is None:
        check = functools.partial(identity.check_origin, inputs, config)
        train_resolved(_on_its_trunk(config, trunk) if trunk else config, open_data=open_data, check=check)
    return _leaders(folder.summary()) or {}


def _task_scores(config: Config, asked: Tasks, capacities: Sequence[Capacity]) -> dict[str, float]:
    """Returns the benchmarks' scores at `eval_capacity_factor`, where the run's own held-out loss is taken."""
    capacity: Capacity = config.model.moe.eval_capacity_factor if config.model.moe else None
    if capacity is None and None not in capacities:  # Expert choice has no dropless form.
        capacity = final_capacity(config)
    with importing_late(config):
        opened = open_model(str(config.run_dir), allow_import=True)
        scores = tasks.scores(opened, asked.names, [capacity], **dict(asked.options))
    return {f"{score['task']}/{score['metric']}": score["value"] for score in scores}


def work(
    config: ResolvedConfig,
    capacities: Sequence[Capacity],
    inputs: Inputs,
    trunk: Trunk | None = None,
    asked: Tasks | None = None,
) -> None:
    run_dir = Path(str(config.run_dir))
    earlier = _leaders(read_result(run_dir))
    result: Tree = {"provenance": versions.in_brief(), **sizes(config), "evaluations": {}} | earlier
    if result["status"] == "diverged":  # In another sweep, while this run was queued.
        return
    result.pop("error", None)
    open_data = remembering()
    try:
        summary = _summary(config, inputs, trunk, open_data)
    except Diverged as error:
        _record(run_dir, result | {"status": "diverged", "error": str(error).partition(". ")[0] + "."})
        return
    data = open_data(config)
    identity.check(inputs, config, data)
    missing = [capacity for capacity in capacities if capacity_name(capacity) not in result["evaluations"]]
    with jax.set_mesh(build_mesh(config.mesh, jax.devices())), importing_late(config):
        model = load(run_dir, step=summary["step"], allow_import=True)
        scores = score_held_out([at_capacity(model, capacity) for capacity in missing], data.held_out, config.train)
    for capacity, score in zip(missing, scores, strict=True):
        row = held_out_row(score, data.held_out) | {"val_token_drop_rate": score.token_drop_rate}
        result["evaluations"][capacity_name(capacity)] = row | score.as_lists(_COUNTS)
    if "flops" not in summary:  # It began under a release that added nothing up, so its rows are all there is.
        cost = build(config, open_data=open_data).cost(config, final_capacity(config))
        result["flops_per_assignment"] = sum(cost.flops_per_assignment) // max(len(cost.flops_per_assignment), 1)
        result["dense_flops_per_token"] = cost.dense_flops_per_token
    result["leak"] = summary["leak"] or leak_when_evaluated(config, model, capacities)
    result["status"] = "finished"
    _record(run_dir, result)
    if asked and asked.digest not in result.setdefault("tasks", {}):
        del model  # The harness opens its own.
        result["tasks"][asked.digest] = _task_scores(config, asked, capacities)
        _record(run_dir, result)


def _take_orders(orders: queue.SimpleQueue[bytes], is_idle: threading.Event) -> None:
    """Queues the sweep's orders, and ends this process when the sweep ends. A run under way saves its step first."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:  # A buffer's lock would hold up the exit.
        for line in lines:
            is_idle.clear()
            orders.put(line)
    orders.put(b"")
    if not is_idle.is_set():
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
    os._exit(1)


def _write_output_to(path: str) -> None:
    with Path(path).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def carry_out(order: Tree, *, trunk_alone: bool = False) -> bool:
    """Does a run, and returns whether the process is fit for another. A user's code may have changed anything."""
    config = ResolvedConfig(Config.model_validate(order["config"]))
    trunk = None
    if shared := order["trunk"]:
        trunk = Trunk(ResolvedConfig(Config.model_validate(shared["config"])), shared["step"], shared["inputs"])
    if config.train.compilation_cache:
        compilation_cache.turn_on()
    compilation_cache.turn_off_unless_shared()
    if trunk and trunk_alone:
        with contextlib.suppress(Diverged):  # Each branch finds that again, and records it.
            _grow(trunk, config.mesh)
    else:
        asked = order["tasks"] and Tasks.model_validate(order["tasks"])
        work(config, order["capacities"], order["inputs"], trunk, asked)
    return not any(imported_by_run(each) or each.callbacks for each in (config, trunk.config if trunk else config))


def main() -> None:
    answers = os.dup(sys.stdout.fileno())
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    is_idle = threading.Event()
    threading.Thread(target=_take_orders, args=(orders, is_idle), daemon=True).start()
    setup.for_a_command()
    setup.keep_freed_memory()
    for count, line in enumerate(iter(orders.get, b""), 1):
        order = json.loads(line)
        _write_output_to(order["log"])
        try:
            can_go_on = carry_out(order)
        except (UsageError, RunError, Stopped) as error:
            sys.exit(" ".join(str(error).split()))
        is_idle.set()
        if not can_go_on or count == _MOST_RUNS:
            return
        gc.collect()  # A run's arrays lie in cycles, and the next needs their memory.
        sys.stdout.flush()
        os.write(answers, b"\n")


if __name__ == "__main__":
    with plain_warnings():
        main()
