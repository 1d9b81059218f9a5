"""A training run, from a checked config to its summary."""

import statistics
from typing import Any

import jax
from jax.sharding import Mesh

from moe import __version__
from moe.data.tokenizer import read_tokenizer
from moe.errors import RunError, UsageError, counted, first_line, is_out_of_memory, warn
from moe.files import printable
from moe.model.generation import generate
from moe.training import accounting, compilation_cache, lora_base, machine, preflight, processes
from moe.training.build import build_corpus, build_mesh, with_vocabulary
from moe.training.checkpoints import Found
from moe.training.config import Config, flatten
from moe.training.kernels import chosen_kernels
from moe.training.loop import Loop
from moe.training.metrics import Row, held_out_line
from moe.training.run_folder import RunFolder
from moe.training.step import Program, State, split_weights
from moe.training.warm_start import Source, inherit


def train(config: Config) -> dict[str, Any]:
    """Trains, or resumes from the newest whole checkpoint in `run_dir`, and returns what `summary.json` holds."""
    if config.train.compilation_cache:
        compilation_cache.turn_on()
    compilation_cache.turn_off_unless_shared()
    mesh = build_mesh(config.mesh, jax.devices())
    try:
        with jax.set_mesh(mesh):
            run = _Run(with_vocabulary(inherit(config)), mesh)
            with run.folder.locked():
                return run.to_the_end()
    except Exception as error:
        if is_out_of_memory(error):
            resuming = "To change the type, microbatches or capacity of a run under way, start anew with init_from."
            raise RunError(f"Out of memory. {machine.memory_advice(config)} {resuming}\n{first_line(error)}") from error
        if isinstance(error, OSError):
            raise RunError(f"Cannot go on in {config.run_dir}: {error}. Its checkpoints are untouched.") from error
        raise


class _Run:
    def __init__(self, config: Config, mesh: Mesh) -> None:
        """Finds every mistake in the config, without compiling or writing to the run folder."""
        self.config, self.mesh = config, mesh
        preflight.check_plan(config)
        self.program = Program(config, mesh)
        self.kernels = chosen_kernels(config, self.program.abstract_model, jax.default_backend())
        self.corpus = build_corpus(config)
        preflight.check_data(self.corpus, config)
        self.folder = RunFolder(str(config.run_dir), config.checkpoint.keep, config.checkpoint.keep_best)
        is_new = not self.folder.checkpoints.exist()
        self.source = None
        if config.init_from and is_new:
            self.source = Source(config, self.program.abstract_model, self.corpus.tokenizer_file)
        self.loop = Loop(config, self.program, self.corpus, self.folder)

    def to_the_end(self) -> dict[str, Any]:
        config = self.config
        resumes = self._agree(self.folder.is_resumed_by(config, self.corpus))
        self._introduce()
        if leak := preflight.leak(config):
            warn(f"The model is not causal: {leak}. Its loss can look better than generation would bear out.")
        if late := preflight.late_steering(config):
            warn(late)
        if unsplit := preflight.unsplit_experts(config, self.program.abstract_model):
            warn(unsplit)
        wanted = config.train.check_kernels
        if wanted or (wanted is None and jax.default_backend() == "gpu"):
            passed = preflight.verify_kernels(config, self.program.abstract_model, self.mesh)
            print(f"Kernel checks: {passed} passed", flush=True)

        if jax.default_backend() == "cpu":  # A GPU times kernels as it compiles, and must be left alone for that.
            self.program.start_compiling()
        start, state = self._resume() if resumes else (0, self._start())
        base = lora_base.describe(self.source) if self.source and config.model.lora.rank else None
        self.folder.begin(config, self.corpus, start, base)
        if not resumes:
            self.folder.keep_companions(None if self.source is None else self.source.origin.folder)
        held_out = None
        if start < config.train.steps:
            state, held_out = self.loop.run(state, start)
        summary = self._summary(held_out or self.loop.evaluate(state, start), state) | {
            "causal": not leak,
            "leak": leak,
        }
        self.folder.write_summary(summary)
        print(f"Done: {held_out_line(summary)}. Results are in {self.folder.path}", flush=True)
        if "pruned_parameters" in summary:
            print(f"Pruning would leave {summary['pruned_parameters']:,} of {summary['parameters']:,} parameters.")
        can_generate = config.model.moe is None or config.model.moe.router != "expert_choice"
        if config.train.sample_tokens and self.corpus.held_out_bytes and can_generate:
            print(f"Sample:\n{self._sample(state)}")
        return summary

    def _agree(self, resumes: bool) -> bool:
        """Processes that differ would train on in silence, or hang."""
        facts = flatten(self.config) | {"the data": self.corpus.sha256, "what run_dir holds": resumes}
        first, *others = processes.gather(facts)
        for index, theirs in enumerate(others, 1):
            if differing := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
                raise UsageError(f"Process {index} differs from process 0 in {', '.join(differing)}.")
        return resumes

    def _introduce(self) -> None:
        corpus, cost, lines = self.corpus, self.loop.cost, machine.describe(self.config, self.mesh, self.kernels)
        lines += [
            f"Model: {cost.parameters:,} parameters, {cost.active_parameters:,} active per token"
            + f", {cost.trained_parameters:,} trained" * (cost.trained_parameters < cost.parameters),
            f"Data: {len(corpus.train):,} training and {len(corpus.held_out):,} held-out tokens, "
            f"from {counted(corpus.documents, 'document')} in {counted(corpus.files, 'file')}",
        ]
        print("\n".join(lines), flush=True)
        if warning := machine.idle_gpu_warning():
            warn(warning)

    def _start(self) -> State:
        print(f"Starting {self.folder.path}", flush=True)
        state = self.program.initialize(self.config.seed)
        if self.source is None:
            return state
        changes = f", where {', '.join(self.source.changes)}" * bool(self.source.changes)
        copies = ". Each expert is a copy of its block's dense network" * self.source.upcycles
        print(f"The weights come from {self.config.init_from}{changes}{copies}", flush=True)
        return self._filled(state, self.source)

    def _filled(self, state: State, source: Source) -> State:
        source.fill(model := self.program.model(state))
        return State(*split_weights(model), state.optimizer)

    def _resume(self) -> tuple[int, State]:
        checkpoints = self.folder.checkpoints
        abstract = self.program.abstract_state
        if abstract.frozen:
            self.source = lora_base.find(self.folder, self.config, self.program.abstract_model)
            abstract = abstract._replace(frozen=self._filled(abstract, self.source).frozen)
        found: Found = checkpoints.newest_whole(abstract.as_trees())
        if found.step > self.config.train.steps:
            raise UsageError(
                f"{self.folder.path} is at step {found.step}, past train.steps={self.config.train.steps}. "
                "Set run_dir to start a new run."
            )
        for step, why in found.damaged.items() if processes.is_leader() else ():
            warn(f"{why}. It is set aside as {checkpoints.set_aside(step).name}.")
        print(f"Resuming {self.folder.path} from step {found.step}", flush=True)
        self.loop.skips.resume(found.trees["progress"])
        return found.step, State.from_trees(found.trees, abstract.frozen)

    def _summary(self, held_out: Row, state: State) -> dict[str, Any]:
        rows, corpus, cost = self.folder.rows(), self.corpus, self.loop.cost
        speeds = [name for name in ("tokens_per_second", "tflops", "mfu") if rows and all(name in r for r in rows)]
        tokens = self.config.train.steps * self.loop.step_tokens
        return {
            "step": self.config.train.steps,
            **held_out,
            **{name: rows[-1][name] for name in ("loss", "drop_rate") if rows},
            **{name: statistics.median(row[name] for row in rows) for name in speeds},
            "skipped_steps": self.loop.skips.total,
            "parameters": cost.parameters,
            "active_parameters": cost.active_parameters,
            "trained_parameters": cost.trained_parameters,
            **accounting.sizes(self.program.model(state), state.optimizer),
            "compiled_bytes": sum(self.program.memory()),
            "tokens": tokens,
            "epochs": tokens / len(corpus.train),
            "data": corpus.hashes | {"train": len(corpus.train), "held_out": len(corpus.held_out)},
            "device": self.mesh.devices.flat[0].device_kind,
            "mesh": dict(self.mesh.shape),
            "kernels": self.kernels.in_use(),
            "versions": {"ragged-moe": __version__, "jax": jax.__version__},
        }

    def _sample(self, state: State) -> str:
        """Half a training sequence at a time, since the model knows no longer context."""
        model, corpus, train = self.program.model(state), self.corpus, self.config.train
        model.set_attributes(eval_capacity_factor=None, raise_if_not_found=False)
        half = max(1, min(train.seq_len // 2, train.sample_tokens))
        options: dict[str, Any] = {"max_new_tokens": half, "temperature": 0.8, "vocab_size": corpus.vocab_size}
        # The held-out text fills the first prompt, so that every round has one shape.
        ids = corpus.held_out[:half].tolist()
        for round_ in range(-(-train.sample_tokens // half)):
            ids += generate(model, [ids[-half:]], **options, seed=self.config.seed + round_)[0]
        ids, file = ids[: half + train.sample_tokens], corpus.tokenizer_file
        return printable(read_tokenizer(file).decode(ids) if file else bytes(ids).decode(errors="replace"))
