"""What a run is made of."""

from jax.sharding import Mesh

from moe.config.capacity import capacity_in
from moe.config.kernels import Kernels, chosen_kernels
from moe.config.schema import ResolvedConfig
from moe.errors import UsageError
from moe.model.rotary import longest_context
from moe.runs.folder import Place, RunFolder
from moe.sources.corpus import corpus_of
from moe.sources.source import RunSource, context_of, declared_context
from moe.sources.warm_start import WarmStart, check_tokenizer
from moe.training import branch, data_order, lora_tokens, own_inputs, preflight
from moe.training.costs import step_cost
from moe.training.optimizer import GivenOptimizer, takes_schedule
from moe.training.schedule import build_schedule
from moe.training.step import Step


class Setup:
    """Making it, under `mesh`, finds the mistakes in a config without compiling or writing to the run folder.

    Attributes:
      optimizer: One that was given in place of the config's.
      schedule: None if that brings its own.
      trunk: What a branch starts from, until it has a checkpoint of its own.
      branched_at: The steps that the run took over from a trunk.
      earlier: The run that a new one starts from, if any.
      code: Digests of the user's code, and of the files that options name.
      sources: Those of the corpus, each at its place.
    """

    def __init__(self, config: ResolvedConfig, mesh: Mesh, optimizer: GivenOptimizer | None) -> None:
        preflight.check_keys(config)
        self.config = config
        self.mesh = mesh
        self.optimizer = optimizer
        self.schedule = build_schedule(config) if optimizer is None or takes_schedule(optimizer) else None
        self.folder = RunFolder(str(config.run_dir), config.checkpoint.keep, config.checkpoint.keep_best)
        self.path = self.folder.path.absolute()
        is_new = not self.folder.checkpoints.exist()
        if not is_new or config.branch_from:
            _check_optimizer(continued := branch.find_trunk(config).run if is_new else self.folder, optimizer)
            self.config = config = lora_tokens.of_run(config, continued)
        self.trunk = branch.checked_trunk(config) if config.branch_from and is_new else None
        self.branched_at = 0
        if self.trunk is not None:
            self.branched_at = self.trunk.step
        elif not is_new and (trunk := self.folder.lineage().get("trunk")):
            self.branched_at = trunk["step"]

        self.step = Step(config, mesh, optimizer, self.branched_at)
        model = self.step.abstract_model
        chosen_kernels(config, model, mesh.devices.flat[0].platform)  # Refuses one that is named, and cannot run here.
        self.step_tokens = config.train.batch_size * config.train.seq_len
        self.corpus = corpus_of(config)
        preflight.check_data(self.corpus, config)
        if self.corpus.trains_on_chats:  # Known only now, since mistakes in the model must not wait for the data.
            if is_new and self.trunk is None:
                self.config = config = lora_tokens.of_corpus(config, self.corpus)
            self.make_step_anew()
            model = self.step.abstract_model
        capacity = capacity_in(config, self.branched_at + 1)
        self.cost = step_cost(config, model, capacity, self.step.objective, has_chats=self.corpus.trains_on_chats)
        self.code = own_inputs.digests(config)  # After tracing, which runs any imports within functions.
        self.warm_start = None
        if self.trunk is not None:
            check_tokenizer("branch_from", self.trunk, self.corpus.tokenizer_file)
        elif config.init_from and is_new:
            self.warm_start = WarmStart(config, model, self.corpus.tokenizer_file)

        origin = self.warm_start.source if self.warm_start else self.trunk
        self.earlier = origin if isinstance(origin, RunSource) else None
        self.places = self._first_places() if is_new else self.folder.lineage().get("places", [])
        self.sources = data_order.placed(self.corpus.sources, self.places)
        self.inherited_context = None if is_new else declared_context(self.folder.path)
        if origin is not None:
            self.inherited_context = context_of(origin, origin.config.model)
        self.context = longest_context(config.model.rope_scaling, self.inherited_context, config.train.seq_len)

    def make_step_anew(self) -> None:
        self.step = Step(self.config, self.mesh, self.optimizer, self.branched_at, self.corpus.trains_on_chats)

    @property
    def is_packed(self) -> bool:
        return self.corpus.trains_on_chats or self.config.train.document_end is not None

    def _first_places(self) -> list[Place]:
        if not self.config.data.rules.goes_on:
            return []
        drawn = data_order.windows_drawn(self.earlier) if self.earlier else {}
        return data_order.places_after(drawn, self.corpus.sources, self.branched_at * self.config.train.batch_size)

    def kernels(self) -> Kernels:
        """They change if one fails its check."""
        platform = self.mesh.devices.flat[0].platform
        return chosen_kernels(self.config, self.step.abstract_model, platform, self.corpus.trains_on_chats)


def _check_optimizer(folder: RunFolder, given: GivenOptimizer | None) -> None:
    """Two optimizers may have states of one shape, so a checkpoint that fits proves nothing."""
    was_given = "optimizer" in folder.lineage()
    if was_given and given is None:
        raise UsageError(f"{folder.path} was trained with moe.train(optimizer=...). Pass that optimizer again.")
    if given is not None and not was_given:
        raise UsageError(
            f"{folder.path} was trained with its config's optimizer, so it cannot go on with optimizer=. "
            "Set run_dir to start a new run, and init_from to start it from these weights."
        )
