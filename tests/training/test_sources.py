"""A user's `data.source`, and what is easiest to see through one: epochs, ramped batches and a schedule."""

import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe
from tests.training import sources
from tests.training.small import FIXTURES, stored, train_small, without_speed
from tests.training.sources import NUMBERED, train_and_watch

pytestmark = pytest.mark.xdist_group("sources")
SOURCE = f"data.source={NUMBERED}"
GIVEN = {}


def given(split, seq_len):
    return GIVEN.get(split)


@pytest.fixture
def train_on(tmp_path, monkeypatch):
    def train(train, validation, *keys):
        monkeypatch.setitem(GIVEN, "train", train)
        monkeypatch.setitem(GIVEN, "validation", validation)
        return train_small(tmp_path / "run", "data.path=null", f"data.source={__name__}:given", *keys)

    return train


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    return train_and_watch(tmp_path_factory.mktemp("two"), SOURCE, "train.epochs=2.1", "checkpoint.keep=null")


def test_each_epoch_has_each_example_once_and_padding_takes_no_slot(two_epochs):
    run, numbers = two_epochs
    assert run.config["train"]["steps"] == 10
    assert sorted(numbers[:40]) == sorted(numbers[40:]) == list(range(40))
    assert list(range(40)) != numbers[:40] != numbers[40:]
    assert sum(run.metrics[0]["layers"]["requested"][0]) == 2 * sum(16 - n % 5 for n in numbers[:8])
    assert (run.summary["epochs"], run.summary["val_bits_per_byte"]) == (2, None)


def test_the_held_out_loss_is_the_weighted_mean_of_a_plain_loop(train_on):
    rng = np.random.default_rng(0)
    examples = [{"tokens": rng.integers(0, 256, n), "weights": rng.uniform(0, 0.02, n)} for n in (17, 2, 9, 5, 17)]
    examples[0]["weights"][5:9] = 0
    run = train_on([example["tokens"].tolist() for example in examples[:3]], examples, "train.steps=1")
    model, nats = run.model(), []
    for example in examples:
        ids = example["tokens"]
        log_probs = jax.nn.log_softmax(model([np.resize(ids, 17)])[0][0])
        nats += [-float(log_probs[place, id_]) for place, id_ in enumerate(ids[1:])]
    weights = np.concatenate([example["weights"][1:] for example in examples])
    assert run.summary["val_loss"] == pytest.approx(np.average(nats, weights=weights), rel=1e-5)
    assert run.summary["val_tokens"] == len(nats) - 4


@pytest.mark.slow
def test_small_weights_give_the_same_mean_in_any_number_of_microbatches(train_on, tmp_path):
    rng = np.random.default_rng(0)
    examples = [{"tokens": rng.integers(0, 256, 17), "weights": np.full(17, 1e-3 * n)} for n in range(8)]
    keys = "train.steps=1", "model.moe.router_options={}", "model.moe.balance_weight=0"
    whole, parts = (
        train_on(examples, examples[1:], *keys, f"train.microbatches={n}", f"run_dir={tmp_path / str(n)}").metrics[0]
        for n in (1, 4)
    )
    assert (parts["loss"], parts["grad_norm"]) == pytest.approx((whole["loss"], whole["grad_norm"]), rel=1e-5)
    assert whole["loss"] > 5


def test_a_run_resumes_exactly_and_not_on_other_examples(two_epochs, tmp_path):
    class Stop(moe.Callback):
        def on_step(self, event):
            if event.step == 3:
                event.stop()

    keys = *sources.KEYS, SOURCE, "train.epochs=2.1"
    train_small(tmp_path, *keys, callbacks=[Stop()])
    with pytest.raises(moe.UsageError, match=r"holds another run: data.source_options was"):
        train_small(tmp_path, *keys, "data.source_options.first=1")
    with pytest.raises(moe.UsageError, match="from other source_options"):  # Of which no hashed example shows a trace.
        train_small(tmp_path, *keys, "data.source_options.spoilt=[999]")
    train_small(tmp_path, *keys)
    assert stored(tmp_path, 10) == stored(two_epochs[0].path, 10)


@pytest.mark.slow
def test_a_mesh_gets_the_same_examples(two_epochs, tmp_path):
    run, numbers = train_and_watch(tmp_path, SOURCE, "train.epochs=2.1", "mesh.data=2", "mesh.expert=2")
    assert numbers == two_epochs[1]
    assert run.summary["val_loss"] == pytest.approx(two_epochs[0].summary["val_loss"], rel=1e-4)


@pytest.mark.parametrize("ignores_the_split", [False, True])
def test_without_a_validation_split_of_its_own_some_examples_are_held_out(train_on, ignores_the_split):
    examples = sources.numbered("train", 16, count=40)
    keys = *sources.KEYS, "data.val_fraction=0.2", "train.epochs=2"
    run = train_on(examples, examples if ignores_the_split else None, *keys)
    trained = {round(row[name]) for row in run.metrics for name in row if name.startswith("row ")}
    held_out = set(range(40)) - trained
    assert 4 <= len(held_out) <= 12
    assert run.summary["val_tokens"] == sum(16 - n % 5 for n in held_out)


def test_the_parts_of_a_mix_take_turns_by_their_names_in_whatever_order_they_are_written(tmp_path):
    mix = {name: {"source": NUMBERED, "source_options": {"first": first}} for name, first in (("b", 100), ("a", 0))}
    _, numbers = train_and_watch(tmp_path, f"data.mix={json.dumps(mix)}", "train.steps=1")
    assert [number // 100 for number in numbers] == [0, 1] * 4


def test_a_source_mixes_with_files_and_serves_as_a_held_out_set(tmp_path):
    mix = {"prose": {"path": str(FIXTURES / "corpus.txt"), "weight": 3}, "mine": {"source": NUMBERED}}
    mix["mine"]["source_options"] = {"first": 1}
    sets = f"data.val_sets={json.dumps({'mine': {'source': NUMBERED}})}"
    run, numbers = train_and_watch(tmp_path, f"data.mix={json.dumps(mix)}", sets)
    assert numbers.count(0) == 36  # A window of the file has no number.
    assert len(set(numbers)) == 13
    assert run.summary["val_sets"]["mine"]["tokens"] == sum(16 - n % 5 for n in range(240, 251))
    assert run.summary["val_tokens"] > run.summary["val_sets"]["mine"]["tokens"]


@pytest.mark.slow
def test_a_dataset_of_hugging_face_gives_the_batches_of_a_list(train_on, two_epochs):
    examples = [example | {"text": "stays behind"} for example in sources.numbered("train", 16)]
    wrapped = pytest.importorskip("datasets").Dataset.from_list(examples)
    run = train_on(wrapped, sources.numbered("validation", 16), *sources.KEYS, "train.steps=10")
    assert without_speed(run.metrics) == without_speed(two_epochs[0].metrics)


GOOD = {"tokens": [1, 2, 3]}


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ((own for own in [GOOD]), "must be examples with a length and an index"),
        ([], "train split of data.source=.* has no examples"),
        ([{"input_ids": [1, 2]}], r"Example 0 of .* has no 'tokens', only \['input_ids'\]"),
        ([GOOD, {"tokens": range(18)}], r"Example 1 of .* a length of 18, .* train.seq_len \+ 1 = 17"),
        ([{"tokens": []}], "a length of 0"),
        ([{"tokens": "text"}], "one row of integers"),
        ([{"tokens": [1.0, 2.0]}], r"one row of integers as its tokens, and has float32\[2\]"),
        ([{"tokens": [1, 256]}], "the id 256, outside model.vocab_size=256"),
        ([{"tokens": [1, -100]}], "the id -100"),
        ([GOOD | {"weights": [1, 1]}], r"3 tokens, and int32\[2\] as their weights"),
        ([GOOD | {"weights": [1, 1, -1]}], "negative or not finite"),
        ([GOOD | {"id": 2**40}], "beyond 32 bits as 'id'"),
        ([GOOD | {"pairs": [[1], [2, 3]]}], "rows of different lengths as 'pairs'"),
        ([GOOD | {"meta": {"a": 1}}], "no array of numbers"),
        ([GOOD | {"x": [1]}, GOOD | {"x": [1, 2]}], r"int32\[2\] as 'x', and example 0 int32\[1\]"),
        ([GOOD, GOOD | {"segment_ids": [0, 0, 1]}], "whether it has segment_ids"),
    ],
)
def test_a_faulty_example_is_named(train_on, examples, message, tmp_path):
    with pytest.raises(moe.UsageError, match=message):
        train_on(examples, [{"tokens": [4, 5]}])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([SOURCE], "data.source and data.path both name the training data"),
        (["data.source_options.count=3"], "data.source_options is set, but data.source is not"),
        (["data.path=null", SOURCE, "data.source_options.cuont=3"], "cuont is no option .* Did you mean 'count'"),
        (["data.path=null", SOURCE, "data.val_path=a.txt"], "data.val_path is for a run that trains on files"),
        (["data.path=null", "data.mix={a: {weight: 2}}"], "either a path or a source"),
        (["data.path=null", SOURCE, f"data.tokenizer={FIXTURES / 'llama'}", "model.vocab_size=16"], "Raise that"),
        (["data.path=null", "data.source=experiments.ideas.dpo:pairs", "data.source_options.path=no"], "cannot read"),
        (["data.path=null", SOURCE, "train.epochs=0.1"], "train.epochs=0.1 pays for 0 steps"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, message, tmp_path):
    with pytest.raises(moe.UsageError, match=message):
        train_small(tmp_path, *keys)


def test_held_out_examples_are_checked_before_the_first_step(train_on, tmp_path):
    with pytest.raises(moe.UsageError, match="Example 1 of the validation split"):
        train_on([GOOD], [GOOD, {"tokens": [1]}, *[GOOD] * 1000])
    with pytest.raises(moe.UsageError, match="No target of the held-out data has a weight"):
        train_on([GOOD], [GOOD | {"weights": [1, 0, 0]}])
    with pytest.raises(moe.UsageError, match=r"data.val_sets.again has the training examples of data.source"):
        train_on([GOOD] * 9, [GOOD] * 9, f"data.val_sets={json.dumps({'again': {'source': f'{__name__}:given'}})}")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_what_earlier_runs_trained_on_is_not_held_out_after_a_source(train_on, tmp_path):
    first = train_small(tmp_path / "first", "train.steps=1")
    second = train_on(sources.numbered("train", 16), None, f"init_from={first.path}", "train.steps=1")
    with pytest.raises(moe.UsageError, match=r"val_fraction=0.5 would hold out examples of data.source that"):
        train_on(GIVEN["train"], None, f"init_from={second.path}", "data.val_fraction=0.5", f"run_dir={tmp_path / 'b'}")
    saved = moe.save(second.model(), tmp_path / "saved", like=second)
    shutil.rmtree(first.path)
    third = train_small(tmp_path / "third", f"init_from={saved.path}", "data.val_fraction=0.5", "train.steps=1")
    assert third.summary["data"]["held_out"] == 150


def test_a_fault_that_shows_late_costs_no_step(train_on, tmp_path):
    examples = sources.numbered("train", 16, count=2000)
    spoilt = set(range(2000)) - set(np.linspace(0, 1999, 256).round())  # All but those that are checked beforehand.
    _, numbers = train_and_watch(tmp_path / "clean", SOURCE, "data.source_options.count=2000", "train.steps=4")
    examples[(number := min(spoilt & set(numbers[24:])))]["tokens"] = [999, 1]
    with pytest.raises(moe.UsageError, match=f"Example {number:,} of"):
        train_on(examples, sources.numbered("validation", 16), *sources.KEYS)
    assert stored(tmp_path / "run", 3)


def test_another_runs_source_is_not_imported_unasked(two_epochs, tmp_path):
    path = two_epochs[0].path
    with pytest.raises(moe.UsageError, match=f"set data.source={NUMBERED} yourself"):
        moe.train({"branch_from": path, "run_dir": tmp_path, "train.objective": sources.telling, "train.steps": 12})
    with pytest.raises(moe.UsageError, match="names code to import for its data"):
        moe.inspect(path, overrides={"mesh.data": 1})
    assert moe.inspect(two_epochs[0], overrides={"mesh.data": 1}).seen.sum() == two_epochs[0].summary["val_tokens"]


def branch_of(trunk, run_dir, *keys):
    run = moe.train(None, [f"branch_from={trunk}", f"run_dir={run_dir}", SOURCE, sources.KEYS[1], *keys])
    return run, [round(row[name]) for row in run.metrics for name in row if name.startswith("row ")]


def test_a_ramped_batch_keeps_the_optimizer_the_order_of_the_data_and_the_count_of_tokens(two_epochs, tmp_path):
    trunk, numbers = two_epochs
    first = trunk.path / "checkpoints" / "2"
    wide, drawn = branch_of(first, tmp_path / "wide", "train.batch_size=16", "train.tokens=768")
    assert (wide.summary["step"], wide.summary["tokens"], drawn) == (4, 16 * 16 + 2 * 16 * 16, numbers[:48])
    assert stored(wide.path, 2) == stored(trunk.path, 2)
    last, drawn = branch_of(wide.path, tmp_path / "last", "train.batch_size=8", "train.epochs=2")
    assert (last.summary["step"], last.summary["epochs"], drawn) == (8, 2, numbers)
    assert branch_of(wide.path, tmp_path / "last", "train.batch_size=8", "train.epochs=2")[0].summary["step"] == 8


def test_epochs_of_other_data_count_from_the_branch(two_epochs, tmp_path, capsys):
    run, drawn = branch_of(
        two_epochs[0].path, tmp_path, "data.source_options={first: 100, count: 16}", "train.epochs=1"
    )
    assert (sorted(drawn[80:]), run.summary["epochs"]) == (list(range(100, 116)), 1)
    assert "times over" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_branch_may_change_top_k_and_the_routers_options_and_its_budget_counts_the_trunks_flops(tmp_path):
    keys = "model.moe.router_options={}", "model.moe.capacity_factor=null", "train.steps=4", "checkpoint.keep=null"
    trunk = train_small(tmp_path / "trunk", *keys)
    changes = {"model.moe.top_k": 1, "train.batch_size": 4, "model.moe.router_options.bias_update_rate": 0.1}
    budget = 2 * trunk.summary["flops"]
    run = moe.train({"branch_from": trunk, "run_dir": tmp_path / "branch", "train.flops": budget, **changes})
    per_step = (run.summary["flops"] - trunk.summary["flops"]) / (run.summary["step"] - 4)
    assert 0 <= budget - run.summary["flops"] < per_step
    assert sum(run.metrics[-1]["layers"]["requested"][0]) == 4 * 16
    assert run.model().moe_layers[0].router.selection_bias[...].any()
    assert stored(run.path, 4)["optimizer"] == stored(trunk.path, 4)["optimizer"]
    with pytest.raises(moe.UsageError, match=r"does not fit the config.*router.bias"):
        moe.train(
            {
                "branch_from": trunk,
                "run_dir": tmp_path / "b",
                "train.steps": 5,
                "model.moe.router_options.use_bias": True,
            }
        )


def staircase(steps, learning_rate, every=1):
    return lambda count: learning_rate * (1 - jnp.floor(count / every) * every / steps)


def falling():
    return lambda count: 1.0 - count


def in_plain_python(learning_rate):
    return lambda count: learning_rate if count < 3 else 0


def test_a_schedule_of_ones_own_gets_the_keys_that_it_names(tmp_path, capsys):
    run = train_small(tmp_path, f"optimizer.schedule={__name__}:staircase", "optimizer.schedule_options.every=2")
    assert [row["learning_rate"] for row in run.metrics] == pytest.approx(np.repeat([0.02, 0.02 * 4 / 6, 0.02 / 3], 2))
    assert "staircase has no argument for optimizer.warmup_steps" in capsys.readouterr().err


@pytest.mark.slow
def test_a_schedule_of_optax_moves_the_weights_as_ours_does_until_its_boundary(tmp_path):
    ours = train_small(tmp_path / "ours", "optimizer.schedule=constant", "optimizer.warmup_steps=0")
    options = "optimizer.schedule_options={init_value: 0.02, boundaries_and_scales: {3: 0.1}}"
    theirs = train_small(tmp_path / "theirs", "optimizer.schedule=optax:piecewise_constant_schedule", options)
    are_equal = [
        one["loss"] == pytest.approx(other["loss"]) for one, other in zip(ours.metrics, theirs.metrics, strict=True)
    ]
    assert are_equal == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["schedule=cosin"], "Did you mean 'cosine'"),
        (["schedule_options.every=2"], "schedule_options is for a module:name"),
        ([f"schedule={__name__}:in_plain_python"], "write it with jax.numpy"),
        (["schedule=optax:constant_schedule"], "missing a required argument: 'value'"),
        ([f"schedule={__name__}:falling"], "gives the rate -1 at count 2"),
        (["schedule=optax:sgd"], "must return a function from a count of steps"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(keys, message, tmp_path):
    with pytest.raises(moe.UsageError, match=message):
        train_small(tmp_path, *(f"optimizer.{key}" for key in keys))


def test_recall_asks_for_what_it_listed():
    from experiments.ideas.recall import Recall

    example = Recall("train", 32)[5]
    listed, asked = example["tokens"].reshape(2, 8, 2).tolist()
    assert listed != asked
    assert dict(listed) == dict(asked)
    assert example["tokens"][example["weights"] > 0].tolist() == [value for _, value in asked]
    assert Recall("validation", 32)[5]["tokens"].tolist() != example["tokens"].tolist()


@pytest.mark.slow
def test_dpo_starts_at_log_two_and_raises_the_chosen_answers_over_the_rejected(tmp_path):
    base = train_small(tmp_path / "base", "model.moe.router_options={}")
    keys = {"init_from": base, "train.objective_options.reference": base, "optimizer.learning_rate": 0.01}
    run = moe.train("experiments/ideas/dpo.yaml", keys | {"run_dir": tmp_path / "run", "mesh.data": 1})
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert run.metrics[-1]["preferred"] == 1

    def margin(model):
        def log_prob(answer):
            ids = list(b"two and two make " + answer)
            log_probs = jax.nn.log_softmax(model([np.resize(ids, 32)])[0][0])
            return sum(log_probs[place - 1, ids[place]] for place in range(17, len(ids)))

        return log_prob(b"four.") - log_prob(b"4.")

    assert margin(run.model()) > margin(base.model()) + 1
