"""The three ways into a run: anew, from its own checkpoint, or from a trunk's. Each readies the run folder."""

import dataclasses
from pathlib import Path

from flax import nnx

from moe.buckets.mirror import address
from moe.config.capacity import capacity_in
from moe.config.keys import Policy
from moe.config.schema import ResolvedConfig, changes, keys_with
from moe.data.dataset import Dataset
from moe.errors import UsageError, warn
from moe.model import weights
from moe.model.interface import Model
from moe.model.rotary import longest_context
from moe.runs import checkpoint
from moe.runs.folder import Lineage, Offset, Row, RunFolder
from moe.runs.record import Progress
from moe.runtime import processes
from moe.sources.corpus import trained_before
from moe.sources.source import RunSource, declared_context
from moe.sources.warm_start import WarmStart, check_tokenizer, describe_lora_base, find_lora_base
from moe.training import branch, own_inputs
from moe.training.building import Parts
from moe.training.health import without_losses
from moe.training.schedule import jump_in_rate
from moe.training.step import State, Step

Start = tuple[int, State, Progress]  # The steps that are done, and what they left.


def check_continuation(config: ResolvedConfig, has_given_optimizer: bool) -> None:
    """Refuses what cannot go on from the run or trunk that the config names. It needs neither a model nor data."""
    folder = RunFolder(str(config.run_dir))
    is_new = not folder.checkpoints.exist()
    if is_new and not config.branch_from:
        return
    continued = branch.find_trunk(config).run if is_new else folder
    continued.checkpoints.check_resumable()
    # Two optimizers may have states of one shape, so a checkpoint that fits proves nothing.
    was_given = "optimizer" in continued.lineage()
    if was_given and not has_given_optimizer:
        raise UsageError(f"{continued} was trained with moe.train(optimizer=...). Pass that optimizer again.")
    if has_given_optimizer and not was_given:
        raise UsageError(
            f"{continued} was trained with its config's optimizer, so it cannot go on with optimizer=. "
            "Set run_dir to start a new run, and init_from to start it from these weights."
        )
    if is_new:
        branch.checked_trunk(config)


class Origin:
    """Where a run comes from. Making it checks that its parts fit that, and writes nothing.

    Attributes:
      trunk: What a branch starts from, until it has a checkpoint of its own.
      warm_start: The weights of `init_from`, until then.
      branched_at: The steps that the run took over from a trunk.
      data: The run's, with each source at the place where earlier runs left it.
      context: The longest sequence that the weights are made for.
    """

    def __init__(self, config: ResolvedConfig, parts: Parts) -> None:
        self._config = config
        self._parts = parts
        self.folder = RunFolder(str(config.run_dir), config.checkpoint.keep, config.checkpoint.keep_best)
        self.path = self.folder.path.absolute()
        is_new = not self.folder.checkpoints.exist()
        self.ancestors = branch.ancestors_of(config)
        self.branched_at = self.ancestors[-1].last if self.ancestors else 0
        self.trunk = branch.find_trunk(config) if config.branch_from and is_new else None
        self.warm_start = None
        if self.trunk is not None:
            check_tokenizer("branch_from", self.trunk, parts.data.tokenizer_file)
        elif config.init_from and is_new:
            self.warm_start = WarmStart(config, parts.model.abstract, parts.data.tokenizer_file)

        source = self.warm_start.source if self.warm_start else self.trunk
        if isinstance(source, RunSource):
            branch.check_held_out(source, config, parts.data.sources)
        self._places = self._first_places(source) if is_new else self.folder.lineage().get("places", [])
        self.data = _placed(parts.data, self._places)
        self._inherited_context = None if is_new else declared_context(self.folder.path)
        if source is not None:
            self._inherited_context = source.context(source.config.model)
        self.context = longest_context(config.model.rope_scaling, self._inherited_context, config.train.seq_len)

    def tokens_up_to(self, step: int) -> int:
        """Returns the tokens of all steps so far, any padding and those of a trunk included."""
        train = self._config.train
        before = sum(ancestor.examples for ancestor in self.ancestors)
        return (before + (step - self.branched_at) * train.batch_size) * train.seq_len

    def _first_places(self, source: object) -> list[Offset]:
        if not self._config.data.rules.goes_on:
            return []
        drawn = branch.examples_drawn(source) if isinstance(source, RunSource) else {}
        return branch.places_after(drawn, self._parts.data.sources, self.branched_at * self._config.train.batch_size)

    def begin(self, step: Step, *, resumes: bool) -> Start:
        """Makes or restores the state. Trace `step` first, which runs any imports within the user's functions."""
        if resumes:
            return self._resumed(step)
        return self._anew(step) if self.trunk is None else self._branched(step, self.trunk)

    def _anew(self, step: Step) -> Start:
        config, warm_start = self._config, self.warm_start
        if self.folder.failure():
            warn(f"{self.folder} held a run that diverged, which starts over. Any last_finite in it is of that run.")
        processes.say(f"Starting {self.folder}")
        if warm_start is None:
            state = step.initialize(config.seed)
        else:
            processes.say(str(warm_start))
            state = step.starting_from(self._filled(step, step.initialize(config.seed), warm_start))
        base = warm_start if config.model.lora.rank else None
        self._write(0, [], self._lineage(base), base)
        self._keep_inputs(warm_start.source.folder if warm_start else None)
        return 0, state, {}

    def _resumed(self, step: Step) -> Start:
        config, folder = self._config, self.folder
        own_inputs.check_unchanged(folder, own_inputs.digests(config))
        abstract, base = self._with_frozen_weights(step, folder)
        found = folder.checkpoints.newest_whole(abstract.as_trees())
        if found.step > config.train.steps:
            raise UsageError(
                f"{folder} is at step {found.step}, past train.steps={config.train.steps}. "
                "Set run_dir to start a new run."
            )
        for damaged, why in found.damaged.items() if processes.is_leader() else ():
            warn(f"{why}. It is set aside as {folder.checkpoints.set_aside(damaged).name}.")
        processes.say(f"Resuming {folder} from step {found.step}")
        if goes_on := found.step < config.train.steps:
            self._warn_of_a_jump(folder, found.step)
        before, lineage = folder.lineage(), self._lineage(base)
        if before.get("optimizer") != lineage.get("optimizer"):
            warn(
                f"Unless only JAX or Optax has changed, optimizer= is not the one that took the first "
                f"{found.step} steps."
            )
            if not goes_on:  # And it takes none now.
                lineage["optimizer"] = before["optimizer"]
        if base is not None and base.source.folder == folder.base:
            lineage["base"] = before["base"]  # With the place that they came from.
        if "trunk" in before:
            lineage["trunk"] = before["trunk"]
        self._write(found.step, folder.rows(), lineage, base)
        return found.step, abstract.with_trees(found.trees), found.progress

    def _branched(self, step: Step, trunk: RunSource) -> Start:
        abstract, base = self._with_frozen_weights(step, trunk.run)
        is_new = weights.new_beside(trunk.identity)  # A new drop rule may bring a random stream.
        new_buffers, stored = nnx.split_state(abstract.buffers, is_new, ...)
        average = abstract.average if "average" in trunk.arrays else None
        restored = checkpoint.restore(
            Path(trunk.location), abstract._replace(buffers=stored, average=average).as_trees()
        )
        state = step.with_average(abstract.with_trees(restored.trees))
        if new_buffers:
            fresh = nnx.filter_state(step.initial_buffers(self._config.seed), is_new)
            state = state._replace(buffers=nnx.merge_state(state.buffers, fresh))

        processes.say(f"Branching {self.folder} from step {trunk.step} of {trunk.run}")
        theirs = trunk.run.config()
        for change in changes(theirs, self._config, ignored=keys_with(Policy.NOT_FROM_TRUNK)):
            processes.say(f"  {change}")
        self._warn_of_a_jump(trunk.run, trunk.step)
        lineage = self._lineage(base)
        lineage["trunk"] = {
            "location": address(trunk.location),
            "step": trunk.step,
            "config": theirs.model_dump(mode="json"),
            "ancestors": [ancestor._asdict() for ancestor in self.ancestors],
        }
        self._write(trunk.step, trunk.run.rows(), lineage, base)  # With the trunk's rows, its curves are whole.
        self._keep_inputs(trunk.folder)
        objectives = {(own.objective, repr(own.objective_options)) for own in (theirs.train, self._config.train)}
        losses_compare = len(objectives) == 1 and trunk.run.manifest()["data"] == self.data.hashes
        return trunk.step, state, restored.progress if losses_compare else without_losses(restored.progress)

    def _warn_of_a_jump(self, before: RunFolder, step: int) -> None:
        if self._parts.optimizer.schedule is not None and (jump := jump_in_rate(before.config(), self._config, step)):
            warn(jump)

    def _filled(self, step: Step, state: State, warm_start: WarmStart) -> Model:
        model = step.model(state, capacity_in(self._config, 1))
        warm_start.fill(model)
        return model

    def _with_frozen_weights(self, step: Step, folder: RunFolder) -> tuple[State, WarmStart | None]:
        """Returns the abstract state with any weights under adapters, which the checkpoints in `folder` leave out."""
        abstract = step.abstract_state
        if not abstract.frozen:
            return abstract, None
        base = find_lora_base(folder, self._config, self._parts.model.abstract)
        _, frozen, _ = step.spec.split(self._filled(step, abstract, base))
        return abstract._replace(frozen=frozen), base

    def _write(self, done: int, rows: list[Row], lineage: Lineage, base: WarmStart | None) -> None:
        self.folder.begin(self._config, self.data.hashes, self.data.tokenizer_file, done, rows, lineage)
        if base is not None and isinstance(base.source, RunSource):
            self.folder.keep_base(base.source.folder, Path(base.source.location))

    def _keep_inputs(self, source: Path | None) -> None:
        corpus = self.data.corpus
        self.folder.keep_inputs(source, corpus, corpus.trained_before if corpus else trained_before(self._config))

    def _lineage(self, base: WarmStart | None) -> Lineage:
        lineage, corpus = Lineage(places=self._places), self.data.corpus
        if code := own_inputs.digests(self._config):
            lineage["code"] = code
        if self._inherited_context is not None:
            lineage["context"] = self._inherited_context
        if corpus and corpus.chats and corpus.chats.template.is_dated:
            lineage["day"] = str(corpus.chats.template.day)
        if base is not None:
            lineage["base"] = describe_lora_base(base)
        if self._parts.optimizer.fingerprint is not None:
            lineage["optimizer"] = self._parts.optimizer.fingerprint
        return lineage


def _placed(data: Dataset, places: list[Offset]) -> Dataset:
    if not places:  # A run of data.version 1 or 2 has none.
        return data
    sources = [source._replace(offset=place["offset"]) for source, place in zip(data.sources, places, strict=False)]
    return dataclasses.replace(data, sources=sources)
