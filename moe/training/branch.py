"""Going on from another run's checkpoint, with its optimizer, its place in the data and its random streams."""

from collections.abc import Collection
from pathlib import Path

from flax import nnx

from moe.config.keys import Policy
from moe.config.schema import Config, changes, keys_with
from moe.errors import UsageError
from moe.model import weights
from moe.runs import checkpoint
from moe.runs.record import Progress
from moe.sources.source import RunSource
from moe.training.step import State, Step


def find_trunk(config: Config) -> RunSource:
    try:
        return RunSource(str(config.branch_from))
    except UsageError as error:
        raise UsageError(f"branch_from: {error}") from error


def check_changes(trunk: Config, branch: Config, step: int, also_free: Collection[str] = ()) -> None:
    """`step` is the trunk's last."""
    free = {*keys_with(Policy.BRANCH | Policy.RESUME), *also_free}
    if branch.model.lora.rank:  # Its base is checked by content, so that may move.
        free.add("init_from")
    if differences := changes(trunk, branch, free):
        raise UsageError(
            f"A branch cannot change this: {'; '.join(differences)}. To take only the weights, use init_from."
        )
    if branch.train.steps <= step:
        raise UsageError(
            f"The branch begins after step {step}, and ends at train.steps={branch.train.steps}. "
            "Steps and budgets count from the start of the trunk, so raise it."
        )


def checked_trunk(config: Config) -> RunSource:
    trunk = find_trunk(config)
    check_changes(trunk.run.config(), config, trunk.step, trunk.run.keys_of_given_optimizer())
    return trunk


def restore(trunk: RunSource, abstract: State, step: Step, seed: int) -> tuple[State, Progress]:
    """A new drop rule may bring a random stream, which then starts as it would in a new run."""
    is_new = weights.new_beside(trunk.identity)
    new_streams, stored = nnx.split_state(abstract.buffers, is_new, ...)
    restored = checkpoint.restore(Path(trunk.location), abstract._replace(buffers=stored).as_trees())
    state = abstract.with_trees(restored.trees)
    if new_streams:
        fresh = nnx.filter_state(step.initial_buffers(seed), is_new)
        state = state._replace(buffers=nnx.merge_state(state.buffers, fresh))
    return state, restored.progress
