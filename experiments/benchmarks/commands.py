"""What a user waits for at the command line, beside the same commands at another commit."""

import contextlib
import itertools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from experiments.benchmarks.cases import Contender
from experiments.benchmarks.jax_contenders import OURS
from experiments.benchmarks.suites import Comparison
from experiments.benchmarks.turns import STEPS

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
_ONE_STEP, _FOUR_SEEDS = "one step, new seed and rate", "a sweep of 4 seeds x 20 steps"
_SWEEP = "base: {train: {steps: 20, eval_tokens: 8192, sample_tokens: 0}}\nsettings: {only: {}}\nseeds: [0, 1, 2, 3]"


class _Version:
    """A tree of our code, with caches of its own."""

    def __init__(self, tree: Path, scratch: Path, cleanup: contextlib.ExitStack) -> None:
        self._variables = os.environ | {"PYTHONPATH": str(tree), "XDG_CACHE_HOME": str(scratch / "cache")}
        self._scratch, self._cleanup, self._counter = scratch, cleanup, itertools.count(1)

    def _command(self, *words: str) -> list[str]:
        return [sys.executable, "-P", "-m", "moe", *words]

    def _new_run(self) -> str:
        return f"run_dir={self._scratch / str(next(self._counter))}"

    def run(self, *words: str, code: int = 0) -> None:
        done = subprocess.run(self._command(*words), env=self._variables, capture_output=True, text=True)
        if done.returncode != code:
            raise RuntimeError(f"moe {' '.join(words)} failed:\n{done.stderr}")

    def one_step(self) -> None:
        seed = next(self._counter)
        self.run("train", "train.steps=1", f"seed={seed}", f"optimizer.learning_rate={seed}e-4", self._new_run())

    def sweep(self) -> None:
        (self._scratch / "sweep.yaml").write_text(_SWEEP)
        self.run("sweep", str(self._scratch / "sweep.yaml"), self._new_run())

    def training(self, config: Path) -> Callable[[], None]:
        """Starts a run, and returns a function that lets it take a few steps."""
        words = "train", str(config), "train.steps=1e6", "callbacks=turns:Turns", self._new_run()
        run = subprocess.Popen(
            self._command(*words),
            env=self._variables,
            cwd=HERE,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._cleanup.enter_context(run)

        def call() -> None:
            assert run.stdin is not None and run.stdout is not None
            run.stdin.write(b"\n")
            run.stdin.flush()
            if b"waiting\n" not in run.stdout:
                raise RuntimeError(f"moe {' '.join(words)} has ended.")

        return call


def comparisons(commit: str) -> Iterator[Comparison]:
    """Yields a comparison for each command. Its first call, which is not timed, fills the caches."""
    with contextlib.ExitStack() as cleanup:
        ours, theirs, tree = (Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="moe-"))) for _ in range(3))
        archive = subprocess.run(["git", "archive", commit, "moe"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x"], cwd=tree, input=archive.stdout, check=True)
        versions = {OURS: _Version(ROOT, ours, cleanup), f"commit {commit}": _Version(tree, theirs, cleanup)}
        cases: dict[str, Callable[[_Version], Callable[[], None]]] = {
            "moe --help": lambda version: lambda: version.run("--help"),
            "a mistake in a key": lambda version: lambda: version.run("train", "train.stpes=1", code=2),
            _ONE_STEP: lambda version: version.one_step,
            _FOUR_SEEDS: lambda version: version.sweep,
            f"{STEPS} steps of narrow.yaml": lambda version: version.training(HERE / "narrow.yaml"),
        }
        for case, prepare in cases.items():
            contenders = {name: Contender(prepare(version)) for name, version in versions.items()}
            yield Comparison(case, math.nan, contenders, is_long=case in (_ONE_STEP, _FOUR_SEEDS))
