"""One run of a sweep, in its own process: trains it, then evaluates it at each capacity."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from moe.data.corpus import Corpus
from moe.errors import Diverged, RunError, UsageError
from moe.layers.exchange import buffer_rows
from moe.model.transformer import Transformer
from moe.routing.capacity import expert_capacity
from moe.study.folder import EXCHANGE_DEVICES, capacity_name, read_result, write_result
from moe.study.provenance import provenance
from moe.training import accounting, compilation_cache, machine, preflight
from moe.training.build import build_corpus, build_mesh
from moe.training.config import Config
from moe.training.evaluation import evaluate
from moe.training.load import load
from moe.training.run import train
from moe.training.run_folder import RunFolder

_COUNTS = ("requested", "kept", "dropped", "requested_by_position", "dropped_by_position")


def sizes(config: Config) -> dict[str, int]:
    """Slots per expert and group, and one layer's receive buffer if eight devices each had this run's batch."""
    if (moe := config.model.moe) is None:
        return {}
    batch, seq = config.train.batch_size // config.train.microbatches, config.train.seq_len
    group = batch if moe.sequences_per_group == "batch" else moe.sequences_per_group
    slots = expert_capacity(group * seq, moe.num_experts, moe.top_k, moe.capacity_factor)
    found = {} if slots is None else {"slots_per_expert": slots}
    if moe.num_experts % EXCHANGE_DEVICES == 0:
        rows = buffer_rows(
            batch=batch,
            seq=seq,
            sequences_per_group=group,
            capacity=slots or group * seq * moe.top_k,
            num_experts=moe.num_experts,
            slots=moe.num_experts if moe.router == "expert_choice" else moe.top_k,
            repeats=moe.top_k if preflight.has_user_routing(moe) else 1,
            peers=EXCHANGE_DEVICES,
        )
        found["exchange_bytes"] = (
            rows.landing(moe.transport) * config.model.d_model * jnp.dtype(config.model.dtype).itemsize
        )
    return found


def _evaluation(model: Transformer, config: Config, corpus: Corpus, factor: float | None) -> dict[str, Any]:
    for layer in model.moe_layers:
        layer.eval_capacity_factor = factor
    result = evaluate(model, corpus, config.train)
    counts = {name: getattr(result.stats, name).tolist() for name in _COUNTS}
    return result.row() | {"val_token_drop_rate": float(result.stats.token_drop_rate)} | counts


def work(config: Config, capacities: Sequence[float | None]) -> None:
    run_dir = Path(str(config.run_dir))
    if config.train.compilation_cache:
        compilation_cache.turn_on()
    result: dict[str, Any] = {"provenance": provenance(), **sizes(config), "evaluations": {}} | read_result(run_dir)
    result.pop("error", None)
    try:
        summary = RunFolder(run_dir).summary() or train(config)
    except Diverged as error:
        write_result(run_dir, result | {"status": "diverged", "error": str(error).partition(". ")[0] + "."})
        return
    corpus = build_corpus(config)
    with jax.set_mesh(build_mesh(config.mesh, jax.devices())):
        model = load(run_dir, step=config.train.steps, allow_import=True)
        for factor in capacities:
            if capacity_name(factor) not in result["evaluations"]:
                result["evaluations"][capacity_name(factor)] = _evaluation(model, config, corpus, factor)
    result["flops_per_assignment"] = accounting.cost(model, config.train.seq_len).flops_per_assignment
    result["leak"] = summary["leak"] or preflight.leak_when_evaluated(config, capacities)
    write_result(run_dir, result | {"status": "finished"})


def _end_with_the_sweep() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
    os._exit(1)


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_the_sweep, daemon=True).start()
    machine.quiet_logs()
    machine.keep_freed_memory()
    try:
        work(Config.model_validate(order["config"]), order["capacities"])
    except (UsageError, RunError) as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main()
