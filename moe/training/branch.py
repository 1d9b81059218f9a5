"""What a run takes over from an earlier one: a trunk's checkpoint and steps, and its place in the data."""

from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from moe.config.keys import Policy
from moe.config.loading import to_config
from moe.config.schema import Config, changes, function_of, keys_with
from moe.data.dataset import Source
from moe.data.sampler import times_drawn
from moe.errors import UsageError
from moe.runs.folder import Offset, RunFolder
from moe.sources.dataset import OpenData
from moe.sources.source import RunSource


class Ancestor(NamedTuple):
    """The steps that one run took before a branch left it, with what decided their size.

    Attributes:
      shares: By the hash of each part of its data. If they are unknown, they count as those of the branch.
    """

    first: int  # The steps before it.
    last: int
    batch_size: int
    top_k: int | list[int] | None
    shares: dict[str, str] | None

    @property
    def examples(self) -> int:
        return (self.last - self.first) * self.batch_size

    def examples_of(self, source: Source) -> Fraction:
        return self.examples * (source.share if self.shares is None else Fraction(self.shares.get(source.sha256, 0)))


def with_ancestor(
    before: Sequence[Ancestor], config: Config, step: int, shares: dict[str, str] | None
) -> list[Ancestor]:
    """Returns the ancestors of a branch that leaves the run of `config` after `step`. `before` are that run's own."""
    top_k = config.model.moe.top_k if config.model.moe else None
    return [*before, Ancestor(before[-1].last if before else 0, step, config.train.batch_size, top_k, shares)]


def _recorded_ancestors(folder: RunFolder) -> list[Ancestor]:
    if (trunk := folder.lineage().get("trunk")) is None:
        return []
    if "ancestors" not in trunk:  # Then no branch could change the size of a step.
        return with_ancestor([], to_config(trunk["config"]), trunk["step"], None)
    return [Ancestor(**ancestor) for ancestor in trunk["ancestors"]]


def ancestors_of(config: Config) -> list[Ancestor]:
    """Returns the runs whose steps this one takes over, oldest first. A run that is no branch has none."""
    if config.run_dir is not None and (folder := RunFolder(config.run_dir)).has_begun():
        return _recorded_ancestors(folder)
    if config.branch_from is None:
        return []
    trunk = find_trunk(config)
    shares = {offset["sha256"]: offset["share"] for offset in trunk.run.lineage().get("places", [])}
    return with_ancestor(_recorded_ancestors(trunk.run), trunk.config, trunk.step, shares or None)


def ancestors_with(config: Config, trunk: tuple[Config, int] | None, open_data: OpenData | None) -> list[Ancestor]:
    """Returns a run's ancestors, where its `trunk` may be yet to be trained. Without `open_data` it has no shares."""
    if trunk is None:
        return ancestors_of(config)
    shares = {own.sha256: str(own.share) for own in open_data(trunk[0]).sources} if open_data else None
    return with_ancestor(ancestors_of(trunk[0]), *trunk, shares)


def find_trunk(config: Config) -> RunSource:
    try:
        trunk = RunSource(str(config.branch_from))
        trunk.run.checkpoints.check_resumable()
    except UsageError as error:
        raise UsageError(f"branch_from: {error}") from error
    return trunk


def check_changes(trunk: Config, branch: Config, step: int, also_free: Collection[str] = ()) -> None:
    """Refuses a branch that cannot go on from `step` of its trunk."""
    free = {*keys_with(Policy.BRANCH | Policy.RESUME), *also_free}
    if branch.model.lora.rank:  # Its base is checked by content, so that may move.
        free.add("init_from")
    if differences := changes(trunk, branch, free):
        raise UsageError(
            f"A branch cannot change this: {'; '.join(differences)}. To take only the weights, use init_from."
        )
    if branch.train.batch_size != trunk.train.batch_size and not branch.data.rules.goes_on:
        raise UsageError(
            f"Under data.version={branch.data.version} a run's place in its data follows from train.batch_size, "
            "so a branch cannot change that. To take only the weights, use init_from."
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


def check_held_out(earlier: RunSource, config: Config, sources: Sequence[Source]) -> None:
    """Refuses to hold out more of a function's examples than a run did that trained on the rest."""
    before, now = earlier.config.data, config.data
    if now.val_fraction <= before.val_fraction:
        return
    theirs, drawn = list(map(function_of, before.functions.values())), examples_drawn(earlier)
    for source in sources:
        if (
            source.key in now.functions
            and function_of(now.functions[source.key]) in theirs
            and source.sha256 not in drawn
        ):
            raise UsageError(
                f"data.val_fraction={now.val_fraction} would hold out examples of {source.key} that {earlier.run} "
                f"trained on. Keep it at {before.val_fraction}, or return a validation split."
            )


def examples_drawn(run: RunSource) -> dict[str, int]:
    """Returns how many examples a run and those before it drew up to its step, by the hash of each source."""
    places = run.run.lineage().get("places", [])
    in_use = [place for place in places if Fraction(place["share"])]
    draws = run.step * run.config.train.batch_size if in_use else 0
    counts = times_drawn([Fraction(place["share"]) for place in in_use], draws)
    drawn = {place["sha256"]: place["offset"] for place in places}
    return drawn | {place["sha256"]: place["offset"] + count for place, count in zip(in_use, counts, strict=True)}


def places_after(drawn: Mapping[str, int], sources: Sequence[Source], draws: int) -> list[Offset]:
    """Returns the places from which a run goes on through its sources, if its own count of draws begins at `draws`."""
    counts = times_drawn([source.share for source in sources], draws)
    places = [
        Offset(sha256=source.sha256, share=str(source.share), offset=drawn.get(source.sha256, 0) - count)
        for source, count in zip(sources, counts, strict=True)
    ]
    resting = sorted(drawn.keys() - {source.sha256 for source in sources})  # A later run may read them again.
    return places + [Offset(sha256=sha256, share="0", offset=drawn[sha256]) for sha256 in resting]
