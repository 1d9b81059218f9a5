"""What each stage runs. Commands start in the root of the clone, and write only under `out`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Command = list[str]
_MOE = [sys.executable, "-m", "moe"]
# Small enough for any CPU, on the GPU's own kernels in Pallas's interpreter.
_SMOKE_MODEL = [
    *("model.d_model=16", "model.num_layers=1", "model.num_heads=2", "model.num_kv_heads=2"),
    *("model.moe.num_experts=4", "model.moe.d_hidden=16", "model.moe.implementation=triton_interpret"),
    *("train.batch_size=2", "train.seq_len=16", "train.eval_tokens=64"),
]


class Options(NamedTuple):
    out: Path
    config: Path | None
    overrides: list[str]
    smoke: bool
    cards: int = 0

    @property
    def keys(self) -> list[str]:
        """The config and its overrides, as every command takes them."""
        config = [str(self.config)] if self.config else ["configs/one_gpu.yaml", "mesh.data=1"]
        return [*config, *(_SMOKE_MODEL if self.smoke else []), *self.overrides]


def doctor(options: Options) -> list[Command]:
    """Values and gradients of every kernel, against NumPy."""
    return [[*_MOE, "doctor", *(options.keys if options.smoke else [])]]


def tests(options: Options) -> list[Command]:
    """The tests of the GPU kernels and of the exchange."""
    files = [
        f"tests/ops/test_{name}.py" for name in ("dot", "fused", "attention", "norm", "all_to_all", "split_product")
    ]
    # Mosaic's come last and apart, since a fault in them may never return.
    parts = ["triton or cudnn or all_to_all or split_product", "mosaic"]
    if options.smoke:
        parts = ["triton and only_the_gradients"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-n", "0" if options.smoke else "4"]
    return [[*pytest, *files, "-k", f"({chosen}) and not compile"] for chosen in parts]


def tune(options: Options) -> list[Command]:
    """Triton's tiles, then Triton against Mosaic. Stages that run after it use the result."""
    return [[*_MOE, "tune", *options.keys, *(["--candidates", "0"] if options.smoke else [])]]


def benchmark(options: Options) -> list[Command]:
    """Ragged dot, the layer and the step, beside PyTorch if it is installed."""
    command = [sys.executable, "-m", "experiments.benchmarks", "--no-compile"]
    command += ["--sizes=smoke", "--rounds=1", "--turn=0"] if options.smoke else ["--rounds=5", "--turn=0.1"]
    # A process for each suite, so that one which fails or fills the card leaves the others alone.
    suites = "layer", "op", "step"
    return [[*command, f"--suites={suite}", f"--out={options.out / 'benchmark' / suite}"] for suite in suites]


def train(options: Options) -> list[Command]:
    """A real training run, with a profile."""
    steps = 4 if options.smoke else 300
    keys = [
        f"run_dir={options.out / 'train'}",
        f"train.steps={steps}",
        f"train.profile_steps=[{steps // 2},{steps // 2 + 2}]",
        f"optimizer.warmup_steps={steps // 4}",
        *("checkpoint.every=null", "checkpoint.keep_best=false"),
        "train.sample_tokens=0",
    ]
    return [[*_MOE, "train", *options.keys, *keys]]


def mesh(options: Options) -> list[Command]:
    """Dropless training with a guest on each card, and an evaluation in the middle. It needs two or more."""
    pretends = options.smoke and options.cards < 2
    devices = 2 if pretends else options.cards
    if devices < 2:
        return []
    steps = 2 if options.smoke else 100
    keys = [
        *(_SMOKE_MODEL if options.smoke else ["model.d_model=512", "model.dtype=bfloat16", "model.moe.d_hidden=256"]),
        f"run_dir={options.out / 'mesh'}",
        *("mesh.data=1", f"mesh.expert={devices}", f"model.moe.num_experts={4 * devices}"),
        "model.moe.transport=ragged",  # Named, so that it fails and does not give way.
        *("model.moe.capacity_factor=null", "model.moe.guest_experts=1"),
        *(f"train.batch_size={4 * devices}", f"train.steps={steps}", f"train.eval_every={steps // 2}"),
        *(f"optimizer.warmup_steps={steps // 4}", "optimizer.learning_rate=0.002", "train.sample_tokens=0"),
    ]
    on_cpu = ["env", "JAX_PLATFORMS=cpu", f"JAX_NUM_CPU_DEVICES={devices}"] if pretends else []
    return [[*on_cpu, *_MOE, "train", "configs/tiny.yaml", *keys]]


def balance(options: Options) -> list[Command]:
    """A skewed layer: dropless, with a pooled capacity, with guests and under FSDP. It needs two or more cards."""
    command = [
        sys.executable,
        "-m",
        "experiments.benchmarks.balance",
        f"--out={options.out / 'balance' / 'results.md'}",
    ]
    if options.smoke:
        return [[*command, "--smoke", "--rounds=1"]]
    return [command] if options.cards > 1 else []


def scheduler(options: Options) -> list[Command]:
    """The step's time and gradients with XLA's latency-hiding scheduler, beside those without it."""
    keys = options.keys
    if options.cards > 1 and not (options.config or options.smoke):  # It hides exchanges, so this step has them.
        sizes = (
            f"model.moe.num_experts={8 * options.cards}",
            f"train.batch_size={16 * options.cards}",
            "model.num_layers=4",
        )
        keys = ["configs/eight_gpus.yaml", f"mesh.expert={options.cards}", *sizes, *options.overrides]
    # The interpreter would show nothing more here, and is slow to compile.
    plain = ["model.moe.implementation=null"] if options.smoke else []
    return [[sys.executable, "-m", "experiments.qualify.scheduler", *keys, *plain]]


def sweep(options: Options) -> list[Command]:
    """A short comparison of a tight capacity with none."""
    keys = [*_SMOKE_MODEL, "train.steps=2"] if options.smoke else []
    return [[*_MOE, "sweep", str(Path(__file__).with_name("sweep.yaml")), f"run_dir={options.out / 'sweep'}", *keys]]


# Training comes first: it is the main job, and no other stage can then use up its time.
STAGES: dict[str, Callable[[Options], list[Command]]] = {
    stage.__name__: stage for stage in (train, doctor, tests, tune, mesh, balance, scheduler, sweep, benchmark)
}
