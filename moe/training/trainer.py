"""A training run, from its config to its summary."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from jax.sharding import Mesh

from moe import sharding
from moe.config import parts
from moe.config.building import build_mesh
from moe.config.keys import flatten
from moe.config.loading import FileOrMapping, load_config
from moe.config.overrides import Overrides
from moe.config.schema import ResolvedConfig
from moe.doctor.verification import verify_kernels
from moe.errors import RunError, UsageError, first_line, is_out_of_memory, warn
from moe.evaluation import leaks
from moe.runs import checkpoint
from moe.runs.folder import Row
from moe.runtime import compilation_cache, hardware, processes
from moe.sources.run import Run
from moe.training import disk, epochs, messages, preflight, start, summary
from moe.training.callbacks import Callback
from moe.training.hooks import Hooks, checked_callbacks, named_callbacks
from moe.training.loop import Loop
from moe.training.optimizer import GivenOptimizer, describing, replaced_keys
from moe.training.progress_bar import ProgressBar
from moe.training.resolving import resolve
from moe.training.schedule import warm_up_warning
from moe.training.setup import Setup
from moe.training.tensorboard import TensorBoard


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
    compilation_cache.check_shared()
    with jax.set_mesh(None):  # The config says which mesh to use.
        given = load_config(config, overrides)
        if optimizer is not None and (keys := replaced_keys(given, optimizer)):
            warn(f"optimizer= takes the place of {', '.join(keys)}.")
        resolved = resolve(given if optimizer is None else describing(given, optimizer))
    callbacks = [*named_callbacks(resolved), *callbacks]
    with _on_its_mesh(resolved) as mesh:
        return _train(Setup(resolved, mesh, optimizer), callbacks)


def train_resolved(
    config: ResolvedConfig, callbacks: Sequence[Callback] = (), check: Callable[[Setup], None] = lambda setup: None
) -> Run:
    """For commands. `check` sees what the run is made of, before anything is written."""
    callbacks = [*named_callbacks(config), *callbacks]
    with _on_its_mesh(config) as mesh:
        check(setup := Setup(config, mesh, None))
        return _train(setup, callbacks)


@contextlib.contextmanager
def _on_its_mesh(config: ResolvedConfig) -> Iterator[Mesh]:
    """It also puts a lack of memory or disk into words."""
    mesh = build_mesh(config.mesh, jax.devices())
    try:
        with jax.set_mesh(mesh), sharding.axis_names(), parts.importing_late(config):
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


def _train(setup: Setup, callbacks: Sequence[Callback]) -> Run:
    with setup.folder.locked():
        resumes = setup.folder.is_resumed_by(setup.config, setup.corpus)
        _check_that_processes_agree(setup, resumes)
        disk.check_room(setup.config, setup.folder.checkpoints, setup.step.abstract_state.as_trees(), setup.branched_at)
        _check_kernels(setup)
        _introduce(setup)
        if jax.default_backend() == "cpu":  # A GPU times kernels as it compiles, and must be left alone for that.
            setup.step.start_compiling()
        checkpoint.orbax()  # Now, and not when the first checkpoint is due.
        loop, hooks = _begin(setup, callbacks, resumes)
        leak = _warn_of_leaks(setup, loop)
        with loop.stops.watching_output():
            result = _run(setup, loop, hooks, leak)
        _conclude(setup, loop, result)
    return Run(setup.path, allow_import=True)


def _warn_of_leak(leak: str | None) -> str | None:
    if leak:
        warn(f"The model is not causal: {leak}. Its loss can look better than generation would bear out.")
    return leak


def _warn_of_leaks(setup: Setup, loop: Loop) -> str | None:
    """Returns why the model is not causal, if it is not."""
    train, model = setup.config.train, loop.model()
    if setup.is_packed and not leaks.keeps_documents_apart(model, train.seq_len):
        cause = "Chats are packed" if setup.corpus.trains_on_chats else "train.document_end is set"
        warn(f"{cause}, and a document's logits still depend on what is packed before it.")
    return _warn_of_leak(leaks.leak_of_run(setup.config, model) or leaks.leak_of_model(model, train.seq_len))


def _run(setup: Setup, loop: Loop, hooks: Hooks, leak: str | None) -> Row:
    """Returns the summary."""
    try:
        loop.run()
        result = summary.summarise(setup, loop)
        # Weights that start at zero can hide a leak.
        leak = leak or _warn_of_leak(leaks.leak_of_model(loop.model(), setup.config.train.seq_len))
        result |= {"causal": not leak, "leak": leak}
        # A run that had already ended keeps what callbacks added to its summary then.
        setup.folder.write_summary((setup.folder.summary() or {}) | result)
    except BaseException as error:
        hooks.end(loop.event(error=error))
        raise
    hooks.end(ending := loop.event(lambda: result))
    if taken := sorted(ending.added.keys() & result.keys()):
        raise UsageError(f"event.log: the summary itself has {taken[0]}. Choose another name.")
    if ending.added:
        setup.folder.write_summary((setup.folder.summary() or result) | ending.added)
    return result


def _check_that_processes_agree(setup: Setup, resumes: bool) -> None:
    """Processes that differ would train on in silence, or hang."""
    facts = flatten(setup.config) | {
        "the data": [setup.corpus.sha256, *(own.sha256 for own in setup.corpus.val_sets.values())],
        "what run_dir holds": resumes,
        "the trunk's step": setup.branched_at,
    }
    first, *others = processes.gather(facts)
    for index, theirs in enumerate(others, 1):
        if differing := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise UsageError(f"Process {index} differs from process 0 in {', '.join(differing)}.")


def _introduce(setup: Setup) -> None:
    config = setup.config
    lines = messages.about_the_machine(config, setup.mesh, setup.kernels())
    lines += messages.about_the_run(config, setup.cost, setup.corpus)
    lines += messages.about_the_export(setup.step.abstract_model)
    processes.say("\n".join(lines))
    if idle := hardware.idle_gpu_warning(jax.default_backend()):
        warn(idle)
    model, corpus = setup.step.abstract_model, setup.corpus
    warnings = [
        *preflight.warnings_about(config, model),
        *epochs.warnings_about(config, corpus),
        warm_up_warning(config) if setup.schedule else None,
    ]
    for warning in filter(None, warnings):
        warn(warning)


def _check_kernels(setup: Setup) -> None:
    train = setup.config.train
    if train.check_kernels is not False:
        packed = {setup.is_packed, setup.is_packed or setup.corpus.chats is not None}
        if verify_kernels(setup.step.abstract_model, train.seq_len, packed, afresh=bool(train.check_kernels)):
            setup.make_step_anew()


def _begin(setup: Setup, callbacks: Sequence[Callback], resumes: bool) -> tuple[Loop, Hooks]:
    if resumes:
        first = start.resumed(setup)
    elif setup.trunk is not None:
        first = start.branched(setup, setup.trunk)
    else:
        first = start.anew(setup)
    (done, _, progress), steps = first, setup.config.train.steps
    if done < steps and processes.is_leader():
        callbacks = [TensorBoard(), *callbacks, ProgressBar(steps)]
    hooks = Hooks(callbacks)
    hooks.restore(progress, resumed=resumes)
    loop = Loop(setup, first, hooks, resumed=resumes)
    if done and not resumes:
        loop.save()  # From here on, the branch needs its trunk no longer.
        setup.folder.checkpoints.wait()
    if done < steps:
        count = len(setup.step.traced)
        processes.say("Compiling the training step" if count == 1 else f"Compiling the step at {count} capacities")
        setup.step.compiled  # noqa: B018
    return loop, hooks


def _conclude(setup: Setup, loop: Loop, result: Row) -> None:
    outcome = "Done" if loop.step == setup.config.train.steps else f"Stopped at step {loop.step}"
    processes.say(f"{outcome}: {messages.about_held_out(result)}. Results are in {setup.folder.path}")
    if "pruned_parameters" in result:
        processes.say(f"Pruning would leave {result['pruned_parameters']:,} of {result['parameters']:,} parameters.")
    if text := summary.sample(setup, loop.model()):
        processes.say(f"Sample:\n{text}")
