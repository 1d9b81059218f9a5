"""The three ways into a run: anew, from its own checkpoint, or from a trunk's. Each readies the run folder."""

from pathlib import Path

from moe.config.capacity import capacity_in
from moe.config.keys import Policy
from moe.config.schema import changes, keys_with
from moe.errors import UsageError, warn
from moe.runs.folder import Lineage, RunFolder
from moe.runs.record import Progress
from moe.runtime import processes
from moe.sources import lora_base
from moe.sources.source import RunSource
from moe.sources.warm_start import WarmStart
from moe.training import branch, own_inputs
from moe.training.schedule import jump_in_rate
from moe.training.setup import Setup
from moe.training.step import State

Start = tuple[int, State, Progress]  # The steps that are done, and what they left.


def anew(setup: Setup) -> Start:
    config, warm_start = setup.config, setup.warm_start
    processes.say(f"Starting {setup.folder.path}")
    state = setup.step.initialize(config.seed)
    companions: Path | None = None
    if warm_start is not None:
        message = f"The weights come from {config.init_from}"
        if warm_start.changes:
            message += f", where {', '.join(warm_start.changes)}"
        if warm_start.upcycles:
            part = f"one of {warm_start.parts} parts of " * (warm_start.parts > 1)
            message += f". Each expert is a copy of {part}its block's dense network"
        processes.say(message)
        state = _filled(setup, state, warm_start)
        companions = warm_start.source.folder
    base = warm_start if config.model.lora.rank else None
    setup.folder.begin(config, setup.corpus, 0, [], _lineage(setup, base))
    setup.folder.keep_history(setup.corpus)
    setup.folder.keep_companions(companions, setup.corpus)
    _keep(setup, base)
    return 0, state, {}


def resumed(setup: Setup) -> Start:
    config, folder = setup.config, setup.folder
    own_inputs.check_unchanged(folder, setup.code)
    abstract, base = _with_frozen_weights(setup, folder)
    found = folder.checkpoints.newest_whole(abstract.as_trees())
    if found.step > config.train.steps:
        raise UsageError(
            f"{folder.path} is at step {found.step}, past train.steps={config.train.steps}. "
            "Set run_dir to start a new run."
        )
    for step, why in found.damaged.items() if processes.is_leader() else ():
        warn(f"{why}. It is set aside as {folder.checkpoints.set_aside(step).name}.")
    processes.say(f"Resuming {folder.path} from step {found.step}")
    goes_on = found.step < config.train.steps
    if goes_on and setup.schedule is not None and (jump := jump_in_rate(folder.config(), config, found.step)):
        warn(jump)
    before = folder.lineage()
    lineage = _lineage(setup, base)
    if before.get("optimizer") != lineage.get("optimizer"):
        warn(f"Unless only JAX or Optax has changed, optimizer= is not the one that took the first {found.step} steps.")
        if not goes_on:  # And it takes none now.
            lineage["optimizer"] = before["optimizer"]
    if base is not None and base.source.folder == folder.base:
        lineage["base"] = before["base"]  # With the place that they came from.
    if "trunk" in before:
        lineage["trunk"] = before["trunk"]
    folder.begin(config, setup.corpus, found.step, folder.rows(), lineage)
    _keep(setup, base)
    return found.step, abstract.with_trees(found.trees), found.progress


def branched(setup: Setup, trunk: RunSource) -> Start:
    """The branch gets the trunk's metrics, so that its curves are whole."""
    config = setup.config
    abstract, base = _with_frozen_weights(setup, trunk.run)
    state, progress = branch.restore(trunk, abstract, setup.step, config.seed)
    rows = trunk.run.rows()
    processes.say(f"Branching {setup.folder.path} from step {trunk.step} of {trunk.folder}")
    theirs = trunk.run.config()
    for change in changes(theirs, config, ignored=keys_with(Policy.NOT_FROM_TRUNK)):
        processes.say(f"  {change}")
    if setup.schedule is not None and (jump := jump_in_rate(theirs, config, trunk.step)):
        warn(jump)
    lineage = _lineage(setup, base)
    lineage["trunk"] = {"location": trunk.location, "step": trunk.step, "config": theirs.model_dump(mode="json")}
    setup.folder.begin(config, setup.corpus, trunk.step, rows, lineage)
    setup.folder.keep_history(setup.corpus)
    setup.folder.keep_companions(trunk.folder, setup.corpus)
    _keep(setup, base)
    return trunk.step, state, progress


def _filled(setup: Setup, state: State, warm_start: WarmStart) -> State:
    model = setup.step.model(state, capacity_in(setup.config, 1))
    warm_start.fill(model)
    return setup.step.state_of(model, state.optimizer)


def _with_frozen_weights(setup: Setup, folder: RunFolder) -> tuple[State, WarmStart | None]:
    """The abstract state, but for the weights under any adapters, which the checkpoints in `folder` leave out."""
    abstract = setup.step.abstract_state
    if not abstract.frozen:
        return abstract, None
    base = lora_base.find(folder, setup.config, setup.step.abstract_model)
    return abstract._replace(frozen=_filled(setup, abstract, base).frozen), base


def _keep(setup: Setup, base: WarmStart | None) -> None:
    if base is not None and isinstance(base.source, RunSource):
        setup.folder.keep_base(base.source.folder, Path(base.source.location))


def _lineage(setup: Setup, base: WarmStart | None) -> Lineage:
    lineage = Lineage(places=setup.places)
    if setup.code:
        lineage["code"] = setup.code
    if setup.inherited_context is not None:
        lineage["context"] = setup.inherited_context
    if (chats := setup.corpus.chats) and chats.template.is_dated:
        lineage["day"] = str(chats.template.day)
    if base is not None:
        lineage["base"] = lora_base.describe(base)
    if setup.step.optimizer_hash is not None:
        lineage["optimizer"] = setup.step.optimizer_hash
    return lineage
