"""Training on conversations, against a loop over them one at a time."""

import datetime
import json

import jax
import numpy as np
import pytest

import moe
from moe import cli
from moe.config.building import build_corpus
from moe.config.loading import load_config
from moe.runs.folder import RunFolder
from moe.sources.dataset import open_data
from moe.training import planning
from moe.training.building import build
from moe.training.planning import resolve_for_a_plan
from moe.training.resolving import resolve
from tests.data.test_chats import PLAIN, published, turns, write
from tests.helpers import slow_if
from tests.training.small import FIXTURES, small_config, small_step, stored, train_small

pytest.importorskip("jinja2")

PAIRS = [("q" * (n % 7) + str(n), "a" * (n * n % 23)) for n in range(60)]
KEYS = [f"data.chat_template={PLAIN}", "train.seq_len=64", "model.moe.router_options={}", "data.val_fraction=0.2"]
DROPLESS = ["model.moe.capacity_factor=null", "model.moe.balance_weight=0"]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write(tmp_path_factory.mktemp("chats") / "chats.jsonl", [{"messages": turns(*pair)} for pair in PAIRS])


def loss_one_by_one(model, texts):
    """The sum over the answers' bytes, and their number."""
    nats = count = 0
    for text in texts:
        ids = [*text.encode(), 0xFF]
        log_probs = np.asarray(jax.nn.log_softmax(model([np.resize(ids, 64)])[0][0]))
        places = range(text.index("assistant: ") + len("assistant: "), len(ids))
        nats, count = nats - sum(log_probs[place - 1, ids[place]] for place in places), count + len(places)
    return nats, count


def gradients(chats, *overrides, blank=0):
    """Of the first eight rows, of which the last few may be `blank`."""
    keys = f"data.path={chats}", *KEYS, *DROPLESS, *overrides
    data = open_data(resolve(small_config("unused", *keys)))
    batch = data.collate([data.sources[0].examples[index] for index in range(8 - blank)], 8)
    with small_step(*keys, has_chats=True) as step:
        state = step.initialize(0)
        grads, (outcome, _) = jax.jit(step.gradients, static_argnums=2)(state, step.placed(batch), None)
        return jax.device_get((grads, outcome)), step.model(state, None), batch


def test_the_loss_is_that_of_each_answer_alone_and_padding_is_not_routed(chats):
    (_, outcome), model, batch = gradients(chats)
    texts = [own.decode() for own in bytes(batch.tokens[batch.mask].tolist()).split(b"\xff")[:-1]]
    nats, count = loss_one_by_one(model, texts)
    assert len(texts) > 8
    assert outcome.loss == pytest.approx(nats / count, rel=1e-5)
    assert outcome.stats.requested.sum() == 2 * sum(len(text) + 1 for text in texts) < 2 * batch.tokens.size


@pytest.mark.parametrize(
    "split",
    [slow_if(False, ["train.microbatches=4"]), slow_if(True, ["train.microbatches=2", "mesh.data=2", "mesh.expert=2"])],
    ids=str,
)
def test_every_scored_token_weighs_the_same_in_any_split_even_with_a_blank_microbatch(chats, split):
    (whole, *_), (parts, *_) = gradients(chats, blank=3), gradients(chats, *split, blank=3)
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=1e-6), whole[0], parts[0])
    np.testing.assert_allclose(*([own[1].loss, own[1].stats.z_loss] for own in (whole, parts)), rtol=1e-5)


@pytest.mark.slow
def test_a_batch_with_nothing_to_score_has_no_gradient(chats):
    (grads, outcome), *_ = gradients(chats, "train.microbatches=2", blank=8)
    assert outcome.loss == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))


def forgets_the_mask(model, batch):
    losses, stats = model.token_losses(batch.tokens, batch.targets, segment_ids=batch.segment_ids)
    return jax.numpy.average(losses, weights=batch.weights), stats, {}


@pytest.mark.parametrize(
    ("name", "warns"), [(f"{__name__}:forgets_the_mask", True), ("experiments.ideas.recall:with_accuracy", False)]
)
def test_an_objective_that_routes_padding_is_warned_of(name, warns, chats):
    config = resolve(small_config("unused", f"data.path={chats}", *KEYS, f"train.objective={name}"))
    assert ("batch.mask" in "".join(build(config).warnings(config))) == warns


def test_the_doctor_and_a_plan_see_the_batches_that_training_does(chats, monkeypatch):
    given = small_config("unused", f"data.path={chats}", *KEYS)
    trained = open_data(resolve(given))
    for quick_bytes in (1 << 20, 0):
        monkeypatch.setattr(planning, "_QUICK_TO_PREPARE", quick_bytes)
        config, for_a_plan = resolve_for_a_plan(given)
        planned = for_a_plan(config)
        assert (planned.collate, planned.packings) == (trained.collate, {True})
        assert bool(planned.sources) == bool(quick_bytes)


def test_a_mix_with_text_holds_out_and_evaluates_the_same_tokens(chats, tmp_path):
    extra = write(tmp_path / "extra.jsonl", [{"prompt": f"{n}?", "completion": "b" * n} for n in range(1, 12)])
    mix = {"chats": chats, "prose": str(FIXTURES / "corpus.txt")}
    keys = ["data.path=null", f"data.mix={json.dumps(mix)}", f"data.val_sets.extra={extra}", "train.steps=2"]
    run = train_small(tmp_path / "run", *KEYS, *DROPLESS, *keys, "train.document_end=10")
    nats, count = loss_one_by_one(run.model(), [f"user: {n}?\nassistant: {'b' * n}\n" for n in range(1, 12)])
    (row,) = moe.evaluate(run, extra, capacity_factors=[None], overrides={"mesh.data": 1})
    for found in (row, run.summary["val_sets"]["extra"]):
        assert (found["loss"], found["tokens"]) == (pytest.approx(nats / count, rel=1e-5), count)
        assert found["bits_per_byte"] == pytest.approx(nats / count / np.log(2), rel=1e-5)
    assert (
        run.summary["val_tokens"] == build_corpus(RunFolder(run.path).config()).held_out.scored - 1
    )  # The text's first.


@pytest.mark.slow
def test_a_run_resumes_with_the_date_that_it_began_on(chats, tmp_path, monkeypatch):
    keys = [
        f"data.path={chats}",
        *KEYS,
        f"data.chat_template={{{{ strftime_now('%d') }}}}{PLAIN}",
        "optimizer.schedule=constant",
    ]
    train_small(tmp_path / "whole", *keys)
    train_small(tmp_path / "halves", *keys, "train.steps=2")
    tomorrow = datetime.date.today() + datetime.timedelta(1)
    monkeypatch.setattr(datetime, "date", type("date", (datetime.date,), {"today": staticmethod(lambda: tomorrow)}))
    train_small(tmp_path / "halves", *keys)
    assert stored(tmp_path / "halves", 6) == stored(tmp_path / "whole", 6)
    later = resolve(
        small_config(tmp_path / "later", f"data.path={chats}", f"init_from={tmp_path / 'whole'}", "train.seq_len=64")
    )
    assert build_corpus(later).chats.template.is_dated  # It has the run's template.


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"model.lora.rank": 16}, {"model.moe": {"num_experts": 4, "top_k": 2, "d_hidden": 32}}],
    ids=["LoRA", "narrower experts"],
)
def test_a_model_without_a_template_learns_to_answer_and_stop_here_and_in_transformers(keys, tmp_path, capsys):
    families = pytest.importorskip("tests.hf.families")
    tokenizer = families.make_chat_model(base := tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    # Its turns end in a token that the model does not declare as an end.
    template = published("smollm2").replace("<|im_start|>", "<|start|>").replace("<|im_end|>", "<|turn|>")
    (tmp_path / "template.jinja").write_text(template)
    system = [{"role": "system", "content": "s"}]
    path = write(tmp_path / "chats.jsonl", [{"messages": system + turns(f"{n}", "the cat")} for n in range(80)])
    config = {"init_from": str(base), "data.path": path, "data.chat_template": str(tmp_path / "template.jinja")}
    config |= {"train": {"steps": 80, "batch_size": 4, "seq_len": 80}, "optimizer.learning_rate": 0.02}
    run = moe.train(config | keys, {"run_dir": str(tmp_path / "run"), "mesh.data": 1, "optimizer.warmup_steps": 5})
    assert "Sample:\n<|start|>system" in capsys.readouterr().out
    if "model.lora.rank" in keys:
        assert run.config["model"]["lora"]["tokens"] == [tokenizer.convert_tokens_to_ids("<|turn|>")]
        again = resolve(
            load_config(config | keys, {"run_dir": str(run.path), "mesh.data": 1, "optimizer.warmup_steps": 5})
        )
        assert RunFolder(run.path).is_resumed_by(again, open_data(again).hashes)

    chat = system + turns("777")
    assert moe.generate(run, [chat], temperature=0, overrides={"mesh.data": 1}) == ["the cat"]
    out = tmp_path / "out"
    assert cli.main(["export", str(run.path), str(out), "mesh.data=1"]) == 0
    exported = families.transformers.AutoTokenizer.from_pretrained(out)
    ids = exported.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = families.read(out).generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    assert (exported.chat_template, tokenizer.decode(answer)) == (template, "the cat<|turn|>")
