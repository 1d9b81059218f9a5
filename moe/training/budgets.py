"""The steps that a budget pays for, and the epochs that steps make. A branch counts its trunks' steps too."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from moe.config.models import abstract_model
from moe.config.parts import importing_late
from moe.config.schema import Config
from moe.data.dataset import Dataset
from moe.errors import UsageError
from moe.sources.dataset import OpenData, plain_collator
from moe.training import branch, costs, preflight
from moe.training.branch import Ancestor
from moe.training.objective import build_objective

MAX_STEPS = 2**31 - 1
MANY_EPOCHS = 4


def examples_read(config: Config, data: Dataset, ancestors: Sequence[Ancestor], step: int) -> dict[str, Fraction]:
    """Returns how many examples of each part of the data a run and its trunks have read after `step`."""
    own = (step - (ancestors[-1].last if ancestors else 0)) * config.train.batch_size
    return {part.key: own * part.share + sum(before.examples_of(part) for before in ancestors) for part in data.sources}


def warnings_about(config: Config, data: Dataset, ancestors: Sequence[Ancestor] = ()) -> Iterator[str]:
    read, seq_len = examples_read(config, data, ancestors, config.train.steps), config.train.seq_len
    return warnings_of_epochs({part.key: float(read[part.key] * seq_len / part.tokens) for part in data.sources})


def warnings_of_epochs(epochs: Mapping[str, float], bound: str = "") -> Iterator[str]:
    for key, count in epochs.items():
        if count > MANY_EPOCHS:
            yield (
                f"The run reads {key} {bound}{count:,.1f} times over. Past about {MANY_EPOCHS} epochs, repeated text "
                "teaches less and less: add data, or shorten the run."
            )


def with_steps(config: Config, trunk: tuple[Config, int] | None, open_data: OpenData) -> Config:
    """Returns the config with the most steps that stay within its budget, in place of that."""
    train = config.train
    budgets = {"tokens": train.tokens, "epochs": train.epochs, "flops": train.flops}
    if (unit := next((unit for unit, budget in budgets.items() if budget is not None), None)) is None:
        return config
    ancestors = branch.ancestors_with(config, trunk, open_data if train.epochs else None)
    done = ancestors[-1].last if ancestors else 0
    if train.tokens is not None:
        steps = done + (train.tokens // train.seq_len - sum(own.examples for own in ancestors)) // train.batch_size
    elif train.epochs is not None:
        data = open_data(config)
        examples = Fraction(str(train.epochs)) * sum(len(source.examples) for source in data.sources)
        steps = done + (examples - sum(examples_read(config, data, ancestors, done).values())) // train.batch_size
    else:
        steps = _within_flops(config, ancestors, open_data)
    if not 1 <= steps <= MAX_STEPS:
        budget = f"train.{unit}={train.tokens or format(budgets[unit], 'g')}"
        raise UsageError(f"{budget} pays for {max(steps, 0):,} steps, and a run has from 1 to {MAX_STEPS:,}.")
    train = train.model_copy(update={"steps": steps, **dict.fromkeys(budgets)})
    return config.model_copy(update={"train": train})


def _with_top_k(config: Config, ancestor: Ancestor) -> Config:
    moe = config.model.moe and config.model.moe.model_copy(update={"top_k": ancestor.top_k})
    return config.model_copy(update={"model": config.model.model_copy(update={"moe": moe})})


def _within_flops(config: Config, ancestors: Sequence[Ancestor], open_data: OpenData) -> int:
    train, model = config.train, abstract_model(config.model)
    preflight.check_microbatches(config)
    preflight.check_capacities(config, model)
    # The cross-entropy costs the same on any batch, so a ladder's budgets need not wait for its corpus.
    collate = open_data(config).collate if train.objective else plain_collator(config)
    with importing_late(config):
        objective = build_objective(train.objective, train.objective_options)
    left = int(train.flops or 0)
    for ancestor in ancestors:
        then = _with_top_k(config, ancestor)
        flops = costs.most_flops(then, abstract_model(then.model), objective, collate, ancestor.first, ancestor.last)
        left -= flops * ancestor.batch_size // train.batch_size
    return costs.last_step_within(left, config, model, objective, collate, ancestors[-1].last if ancestors else 0)
