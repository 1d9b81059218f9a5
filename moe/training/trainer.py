"""A training run, from its config to its summary."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from jax.sharding import Mesh

from moe import sharding
from moe.config import own_files
from moe.config.building import build_mesh
from moe.config.capacity import capacity_in
from moe.config.keys import flatten
from moe.config.loading import FileOrMapping, load_config
from moe.config.overrides import Overrides
from moe.config.parts import importing_late
from moe.config.schema import ResolvedConfig
from moe.data.dataset import Dataset
from moe.doctor.verification import verify_kernels
from moe.errors import RunError, UsageError, first_line, is_out_of_memory, warn
from moe.evaluation import leaks
from moe.model.cost import Cost
from moe.model.interface import Model
from moe.runs import checkpoint
from moe.runs.folder import Row, RunFolder
from moe.runtime import compilation_cache, hardware, processes
from moe.sources import dataset
from moe.sources.opening import Run
from moe.training import disk, messages, preflight, recording, summary
from moe.training.building import Parts, build
from moe.training.callbacks import Callback
from moe.training.hooks import Hooks, checked_callbacks, named_callbacks
from moe.training.loop import Loop
from moe.training.optimizer import GivenOptimizer, describing, replaced_keys
from moe.training.reporters import ProgressBar, TensorBoard
from moe.training.resolving import resolve
from moe.training.start import Origin, check_continuation


def train(
    config: FileOrMapping | None = None,
    overrides: Overrides = None,
    *,
    callbacks: Iterable[Callback] = (),
    optimizer: GivenOptimizer | None = None,
) -> Run:
    """Trains a model as `moe train` does, or resumes from the newest whole checkpoint in `run_dir`.

    Ctrl-C, or interrupting the cell, saves the step and then raises `KeyboardInterrupt`.

    Args:
      config: A YAML file, or a mapping of dotted or nested keys. Keys that it leaves out keep their defaults.
      overrides: Further keys, such as `{"train.steps": 100}`.
      callbacks: They run after those that the config names.
      optimizer: In place of the config's, clipping and weight decay included: any Optax transformation, or a function
        that makes one from the config's learning-rate schedule, such as `optax.lion`. To keep those two,
        name the function in `optimizer.name`.

    Returns:
      The `Run`, with its `summary`, `metrics` and `model()`.

    Example:
      run = moe.train("configs/tiny.yaml", {"model.moe.capacity_factor": 1.0, "run_dir": "runs/factor-1"})
      print(run.summary["val_bits_per_byte"])
    """
    callbacks = checked_callbacks(callbacks)
    own_files.imported()  # Now, since they may be edited before the run copies them.
    compilation_cache.check_shared()
    open_data = dataset.remembering()
    with jax.set_mesh(None):  # The config says which mesh to use.
        given = load_config(config, overrides)
        if optimizer is not None and (keys := replaced_keys(given, optimizer)):
            warn(f"optimizer= takes the place of {', '.join(keys)}.")
        resolved = resolve(given if optimizer is None else describing(given, optimizer), open_data=open_data)
    return train_resolved(resolved, callbacks, optimizer, open_data)


def train_resolved(
    config: ResolvedConfig,
    callbacks: Sequence[Callback] = (),
    optimizer: GivenOptimizer | None = None,
    open_data: dataset.OpenData = dataset.open_data,
    check: Callable[[Origin], None] = lambda origin: None,
) -> Run:
    """Trains a resolved config. `check` sees where the run comes from, before anything is written."""
    callbacks = [*named_callbacks(config), *callbacks]
    with _on_its_mesh(config) as mesh:
        preflight.check_keys(config)
        check_continuation(config, optimizer is not None)
        parts = build(config, open_data=open_data, optimizer=optimizer)
        check(origin := Origin(config, parts))
        # Counting calls the user's own parts, and so finds their mistakes before there is a folder.
        cost = parts.cost(config, capacity_in(config, origin.branched_at + 1))
        with origin.folder.locked():
            loop = _begin(config, parts, origin, cost, mesh, callbacks)
            result = _run(config, parts, origin, loop)
        _say_outcome(config, parts, origin.folder, loop, result)  # Not before a bucket has it all.
    return Run(origin.path, allow_import=True)


@contextlib.contextmanager
def _on_its_mesh(config: ResolvedConfig) -> Iterator[Mesh]:
    """Sets the config's mesh, and puts a lack of memory or disk into words."""
    mesh = build_mesh(config.mesh, jax.devices())
    try:
        with jax.set_mesh(mesh), sharding.axis_names(), importing_late(config):
            yield mesh
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(
                f"Out of memory. {messages.memory_advice(config)} To change the type, microbatches or capacity of a "
                f"run under way, use branch_from.\n{first_line(error)}"
            ) from error
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise RunError(f"Cannot go on in {config.run_dir}: {error}. Its checkpoints are untouched.") from error
        raise


def _begin(
    config: ResolvedConfig, parts: Parts, origin: Origin, cost: Cost, mesh: Mesh, callbacks: Sequence[Callback]
) -> Loop:
    train, folder, corpus = config.train, origin.folder, parts.data.corpus
    resumes = folder.is_resumed_by(config, parts.data.hashes, corpus.record.changes if corpus else ())
    _check_that_processes_agree(config, parts.data, resumes, origin.branched_at)
    step = parts.step(config, mesh, origin.branched_at)
    disk.check_room(config, folder.checkpoints, step.abstract_state.as_trees(), origin.branched_at)
    if train.check_kernels is not False:  # One that fails gives way, so this comes before the step is traced.
        verify_kernels(parts.model.abstract, train.seq_len, parts.data.packings, afresh=bool(train.check_kernels))
    programs = len(step.traced)
    processes.say("\n".join(messages.about_the_run(config, parts, mesh, cost, origin.tokens_up_to(train.steps))))
    idle = hardware.idle_gpu_warning(jax.default_backend())
    for warning in filter(None, [idle, *parts.warnings(config, origin.ancestors)]):
        warn(warning)
    if jax.default_backend() == "cpu":  # A GPU times kernels as it compiles, and must be left alone for that.
        step.start_compiling()
    checkpoint.orbax()  # Now, and not when the first checkpoint is due.

    start = done, _, progress = origin.begin(step, resumes=resumes)
    if done < train.steps or not resumes:
        recording.record_start(config, origin, done, resumed=resumes)
    if done < train.steps and processes.is_leader():
        callbacks = [TensorBoard(), *callbacks, ProgressBar(train.steps)]
    hooks = Hooks(callbacks)
    hooks.restore(progress, resumed=resumes)
    loop = Loop(config, step, origin, start, cost, hooks, resumed=resumes)
    if done and not resumes:
        loop.save()  # From here on, the branch needs its trunk no longer.
        folder.checkpoints.wait()
    if done < train.steps:
        processes.say(
            "Compiling the training step" if programs == 1 else f"Compiling the step at {programs} capacities"
        )
        if loop.probe is not None:  # First, since the step may be compiling on other cores.
            loop.probe.compiled  # noqa: B018
        step.compiled  # noqa: B018
    return loop


def _check_that_processes_agree(config: ResolvedConfig, data: Dataset, resumes: bool, branched_at: int) -> None:
    """Refuses processes that differ, which would train on in silence, or hang."""
    facts = flatten(config) | {
        "the data": [*data.hashes.values(), *(own.sha256 for own in data.val_sets.values())],
        "what run_dir holds": resumes,
        "the trunk's step": branched_at,
    }
    first, *others = processes.gather(facts)
    for index, theirs in enumerate(others, 1):
        if differing := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise UsageError(f"Process {index} differs from process 0 in {', '.join(differing)}.")


def _warn_of_leak(leak: str | None) -> str | None:
    if leak:
        warn(f"The model is not causal: {leak}. Its loss can look better than generation would bear out.")
    return leak


def _first_leak(config: ResolvedConfig, model: Model, is_packed: bool) -> str | None:
    """Returns why the model is not causal, if it is not."""
    seq_len = config.train.seq_len
    if is_packed and not leaks.keeps_documents_apart(model, seq_len):
        warn("Rows are packed, and a document's logits still depend on what is packed before it.")
    return _warn_of_leak(leaks.leak_of_run(config, model) or leaks.leak_of_model(model, seq_len))


def _run(config: ResolvedConfig, parts: Parts, origin: Origin, loop: Loop) -> Row:
    folder, leak = origin.folder, _first_leak(config, loop.model(), parts.data.collate.is_packed)
    with loop.stops.watching_output():
        try:
            loop.run()
            result = summary.summarise(config, parts, origin, loop)
            # Weights that start at zero can hide a leak.
            leak = leak or _warn_of_leak(leaks.leak_of_model(loop.model(), config.train.seq_len))
            result |= {"causal": not leak, "leak": leak}
            # A run that had already ended keeps what callbacks added to its summary then.
            folder.write_summary((folder.summary() or {}) | result)
        except BaseException as error:
            loop.hooks.end(loop.event(error=error))
            raise
        loop.hooks.end(ending := loop.event(lambda: result))
    if taken := sorted(ending.added.keys() & result.keys()):
        raise UsageError(f"event.log: the summary itself has {taken[0]}. Choose another name.")
    if ending.added:
        folder.write_summary((folder.summary() or result) | ending.added)
    return result


def _say_outcome(config: ResolvedConfig, parts: Parts, folder: RunFolder, loop: Loop, result: Row) -> None:
    outcome = "Done" if loop.step == config.train.steps else f"Stopped at step {loop.step}"
    outcome += ", with problems" if result["problems"] else ""
    processes.say(f"{outcome}: {messages.about_held_out(result)}. Results are in {folder}")
    for problem in result["problems"]:
        processes.say(f"  {problem}")
    if "pruned_parameters" in result:
        processes.say(f"Pruning would leave {result['pruned_parameters']:,} of {result['parameters']:,} parameters.")
    if text := summary.sample(config, parts.data, folder.tokenizer_file, loop.model()):
        processes.say(f"Sample:\n{text}")
