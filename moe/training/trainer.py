"""A training run, from its config to its summary."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax

from moe.config.building import build_mesh
from moe.config.keys import flatten
from moe.config.loading import FileOrMapping, load_config
from moe.config.overrides import Overrides
from moe.config.schema import ResolvedConfig
from moe.doctor.verification import verify_kernels
from moe.errors import RunError, UsageError, first_line, is_out_of_memory, warn
from moe.evaluation.leaks import leak_of_run
from moe.runs import checkpoint
from moe.runs.folder import Row
from moe.runtime import compilation_cache, hardware, processes
from moe.sources.run import Run
from moe.training import data_order, epochs, messages, preflight, start, summary
from moe.training.callbacks import Callback, Event, Moment
from moe.training.hooks import Hooks, checked_callbacks, named_callbacks
from moe.training.loop import Loop
from moe.training.optimizer import GivenOptimizer, replaced_keys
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
        that makes one from the config's learning-rate schedule, such as `optax.lion`.
    """
    callbacks = checked_callbacks(callbacks)
    compilation_cache.check_shared()
    with jax.set_mesh(None):  # The config says which mesh to use.
        resolved = resolve(load_config(config, overrides))
    return train_resolved(resolved, callbacks, optimizer)


def train_resolved(
    config: ResolvedConfig,
    callbacks: Sequence[Callback] = (),
    optimizer: GivenOptimizer | None = None,
    check: Callable[[Setup], None] = lambda setup: None,
) -> Run:
    """`check` sees what the run is made of, before anything is written."""
    callbacks = [*named_callbacks(config), *callbacks]
    mesh = build_mesh(config.mesh, jax.devices())
    try:
        with jax.set_mesh(mesh):
            setup = Setup(config, mesh, optimizer)
            check(setup)
            with setup.folder.locked():
                _train(setup, callbacks)
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(
                f"Out of memory. {messages.memory_advice(config)} To change the type, microbatches or capacity of a "
                f"run under way, use branch_from.\n{first_line(error)}"
            ) from error
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise RunError(f"Cannot go on in {config.run_dir}: {error}. Its checkpoints are untouched.") from error
        raise
    return Run(setup.path, allow_import=True)


def _train(setup: Setup, callbacks: Sequence[Callback]) -> None:
    resumes = setup.folder.is_resumed_by(setup.config, setup.corpus)
    _check_that_processes_agree(setup, resumes)
    _check_kernels(setup)
    leak = _introduce(setup)
    if jax.default_backend() == "cpu":  # A GPU times kernels as it compiles, and must be left alone for that.
        setup.program.start_compiling()
    checkpoint.orbax()  # Now, and not when the first checkpoint is due.
    loop, hooks = _begin(setup, callbacks, resumes)
    with loop.stops.watching_output():
        result = _run(setup, loop, hooks, leak)
    _conclude(setup, loop, result)


def _run(setup: Setup, loop: Loop, hooks: Hooks, leak: str | None) -> Row:
    """Returns the summary."""
    try:
        loop.run()
        result = summary.summarise(setup, loop, leak)
        # A run that had already ended keeps what callbacks added to its summary then.
        setup.folder.write_summary((setup.folder.summary() or {}) | result)
    except BaseException as error:
        hooks.end(Moment(loop.step, measure=functools.partial(dict, step=loop.step), copy_model=None, error=error))
        raise
    ending = Moment(loop.step, measure=lambda: result, copy_model=loop.copy_model)
    hooks.end(ending)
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


def _introduce(setup: Setup) -> str | None:
    """Returns why the model is not causal, if it is not."""
    config = setup.config
    lines = messages.about_the_machine(config, setup.mesh, setup.kernels())
    lines += messages.about_the_run(config, setup.cost, setup.corpus)
    lines += messages.about_the_export(setup.program.abstract_model)
    processes.say("\n".join(lines))
    if idle := hardware.idle_gpu_warning():
        warn(idle)
    if leak := leak_of_run(config):
        warn(f"The model is not causal: {leak}. Its loss can look better than generation would bear out.")
    model, corpus = setup.program.abstract_model, setup.corpus
    warnings = [
        *preflight.warnings_about(config, model),
        *epochs.warnings_about(config, corpus),
        warm_up_warning(config) if setup.schedule else None,
        data_order.held_out_warning(setup.earlier, config, corpus) if setup.earlier else None,
    ]
    for warning in filter(None, warnings):
        warn(warning)
    if setup.optimizer is not None and (keys := replaced_keys(config, setup.optimizer)):
        warn(f"optimizer= takes the place of {', '.join(keys)}.")
    return leak


def _check_kernels(setup: Setup) -> None:
    train = setup.config.train
    if train.check_kernels is not False:
        packed = [train.document_end is not None]
        verify_kernels(setup.program.abstract_model, train.seq_len, packed, afresh=bool(train.check_kernels))


def _begin(setup: Setup, callbacks: Sequence[Callback], resumes: bool) -> tuple[Loop, Hooks]:
    if resumes:
        first = start.resumed(setup)
    elif setup.trunk is not None:
        first = start.branched(setup, setup.trunk)
    else:
        first = start.anew(setup)
    steps = setup.config.train.steps
    if first.step < steps and processes.is_leader():
        callbacks = [TensorBoard(), *callbacks, ProgressBar(steps)]
    hooks = Hooks(callbacks, functools.partial(Event, config=setup.config, path=setup.path, resumed=resumes))
    hooks.restore(first.progress, resumed=resumes)
    loop = Loop(setup, first, hooks)
    if first.step and not resumes:
        loop.save()  # From here on, the branch needs its trunk no longer.
        setup.folder.checkpoints.wait()
    if first.step < steps:
        count = len(setup.program.steps)
        processes.say("Compiling the training step" if count == 1 else f"Compiling the step at {count} capacities")
        setup.program.compiled_steps  # noqa: B018
    return loop, hooks


def _conclude(setup: Setup, loop: Loop, result: Row) -> None:
    outcome = "Done" if loop.step == setup.config.train.steps else f"Stopped at step {loop.step}"
    processes.say(f"{outcome}: {messages.about_held_out(result)}. Results are in {setup.folder.path}")
    if "pruned_parameters" in result:
        processes.say(f"Pruning would leave {result['pruned_parameters']:,} of {result['parameters']:,} parameters.")
    if text := summary.sample(setup, loop.model()):
        processes.say(f"Sample:\n{text}")
