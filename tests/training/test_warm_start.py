import functools
import json
import shutil

import numpy as np
import pytest
from flax import nnx
from tokenizers import Tokenizer

import moe
from moe import cli
from moe.config.loading import load_config
from moe.config.models import abstract_model
from moe.data.tokenizer import train_bpe
from moe.routing.routers import ROUTERS
from moe.sources.opening import open_model
from moe.sources.warm_start import WarmStart, inherited_keys
from moe.training.resolving import resolve
from tests.helpers import exhaustive_if, slow_if
from tests.hf import families
from tests.training.small import FIXTURES, SMALL, column, train

TRAINING = [word for word in SMALL if not word.startswith("model.")]


@pytest.fixture
def llama(tmp_path, monkeypatch):
    monkeypatch.setitem(families.SIZES, "vocab_size", 272)
    theirs = families.make("llama", tmp_path / "llama")
    train_bpe([(FIXTURES / "corpus.txt").read_text()], 0, 270).save(str(tmp_path / "llama" / "tokenizer.json"))
    return theirs


@pytest.mark.slow
def test_an_imported_model_is_upcycled_trained_on_packed_documents_and_exported(llama, tmp_path):
    keys = [*TRAINING, f"init_from={tmp_path / 'llama'}", f"run_dir={tmp_path / 'run'}", "mesh.expert=2"]
    keys += ["model.moe={num_experts: 4, top_k: 2, d_hidden: 32}", "train.document_end=tokenizer"]
    keys += ["optimizer.learning_rate=1e-30"]
    train(load_config(None, [*keys, "train.steps=1"]))
    np.testing.assert_allclose(moe.load(tmp_path / "run")(families.TOKENS)[0], families.logits(llama), atol=1e-4)

    shutil.rmtree(tmp_path / "llama")
    train(load_config(None, [*keys, "train.steps=2"]))
    assert column(tmp_path / "run", "step") == [1, 2]
    moe.hf.save(moe.load(tmp_path / "run"), tmp_path / "out", like=tmp_path / "run")
    np.testing.assert_allclose(
        families.logits(out := families.read(tmp_path / "out")), families.logits(llama), atol=1e-4
    )
    text = open_model(tmp_path / "run").text
    assert (out.config.eos_token_id, text.special_tokens, text.stop_tokens, text.context) == (2, (1, 2), (2,), 2048)
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_the_commands_agree_with_transformers(llama, tmp_path, capsys):
    (tmp_path / "text.txt").write_text((text := "the state of the union") + "\n")
    ids = Tokenizer.from_file(str(tmp_path / "llama" / "tokenizer.json")).encode(text).ids
    tokens = families.torch.tensor([[1, *ids, 2]])
    assert cli.main(["eval", str(tmp_path / "llama"), str(tmp_path / "text.txt"), "--json", "--seq-len=32"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["loss"] == pytest.approx(loss := llama(tokens, labels=tokens).loss.item(), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(loss * (len(ids) + 1) / np.log(2) / (len(text) + 1), rel=1e-5)

    model = moe.hf.load(tmp_path / "llama")
    (in_memory,) = moe.evaluate(model, tmp_path / "text.txt", tokenizer=tmp_path / "llama", seq_len=32)
    assert in_memory["loss"] == pytest.approx(loss, rel=1e-5)

    assert cli.main(["generate", str(tmp_path / "llama"), f"--prompt={text}", "--temperature=0", "--json"]) == 0
    want = llama.generate(tokens[:, 1:-1], max_new_tokens=64, do_sample=False, suppress_tokens=[270, 271])
    assert json.loads(capsys.readouterr().out)["tokens"] == want[0, len(ids) :].tolist()


def test_keys_that_are_not_given_come_from_the_source_but_its_code_does_not(tmp_path):
    source = shutil.copytree(FIXTURES / "run_v1", tmp_path / "source")
    theirs = load_config(source / "config.yaml").model
    ours = resolve(load_config(None, [f"init_from={source}", "model.moe.router=hash", "model.remat=true"])).model
    assert (ours.d_model, ours.moe.num_experts, ours.remat) == (theirs.d_model, theirs.moe.num_experts, True)
    assert ours.moe.router_options == {} != theirs.moe.router_options
    ours = resolve(load_config(None, [f"init_from={source}", "model.moe.router_options.jitter=0.1"])).model
    assert ours.moe.router_options == theirs.moe.router_options | {"jitter": 0.1}

    (source / "config.yaml").write_text((source / "config.yaml").read_text().replace("drop: position", "drop: a:b"))
    with pytest.raises(moe.UsageError, match=r"set model\.moe\.drop=a:b yourself"):
        resolve(load_config(None, [f"init_from={source}"]))


@pytest.mark.parametrize(("words", "capacity"), [([], None), (["model.moe.capacity_factor=2"], 2)])
def test_an_upcycled_run_has_no_capacity_unasked_and_normalises_its_router(words, capacity):
    keys = f"init_from={FIXTURES / 'llama'}", "model.moe.router=sinkhorn", "model.moe.router_options.iterations=2"
    layer = resolve(load_config(None, [*keys, *words])).model.moe
    assert (layer.capacity_factor, layer.router_options) == (capacity, {"normalize": True, "iterations": 2})


TOKENS = np.arange(64).reshape(4, 16) * 3
STILL = "optimizer.learning_rate=1e-30", "train.steps=1"


def with_random_router_biases(tmp_path, **layer):
    """Returns a run with these `model.moe` keys, and its model."""
    keys = {"num_experts": 4, "top_k": 2, "d_hidden": 8, "capacity_factor": None, "use_bias": True} | layer
    router = functools.partial(ROUTERS[keys.pop("router", "top_k")], use_bias=True, **keys.pop("router_options", {}))
    model = moe.load(FIXTURES / "run_v1")
    (block,) = model.blocks
    block.feed_forward = moe.MoE(model.embed.embedding.shape[1], **keys, router=router, rngs=nnx.Rngs(0))
    for path, variable in nnx.to_flat_state(nnx.state(block.feed_forward)):
        if path[-1].endswith("bias"):
            drawn = np.random.default_rng(len(path[-1])).normal(0, 0.2, variable.shape)
            nnx.update(block.feed_forward, nnx.from_flat_state({path: variable[...] + drawn.astype("float32")}))
    return moe.save(model, tmp_path / "source", like=FIXTURES / "run_v1"), model


def warm_start(source, *words):
    keys = [word for word in TRAINING if word.partition("=")[0] not in {own.partition("=")[0] for own in words}]
    return moe.train(None, [*keys, f"init_from={source.path}", f"run_dir={source.path.parent / 'run'}", *words])


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"top_k": 1, "null_experts": 1, "router_options": {"selection_bias": True}}, []),
        slow_if(True, {"router_options": {"score": "sigmoid", "normalize": False}}, ["mesh.expert=8"]),
        exhaustive_if(
            True, {"router_options": {"expert_groups": 2, "top_groups": 1}}, ["mesh.expert=2", "mesh.fsdp=2"]
        ),
        exhaustive_if(True, {"router": "threshold"}, []),
        exhaustive_if(True, {}, ["model.moe.d_hidden=4", "model.moe.top_k=4", "mesh.tensor=2"]),
    ],
)
def test_twice_the_experts_start_with_the_logits_of_their_source(layer, words, tmp_path, capsys):
    source, before = with_random_router_biases(tmp_path, **layer)
    run = warm_start(source, "model.moe.num_experts=8", *STILL, *words)
    said = capsys.readouterr()
    assert "one of the source's 4" in said.out
    assert "other logits" not in said.err
    after = run.model()
    if layer.get("router") == "threshold":  # The step has moved its thresholds.
        after.moe_layers[0].router.selection_bias[...] = before.moe_layers[0].router.selection_bias[...].repeat(2)
    assert (after.moe_layers[0].num_experts, after.moe_layers[0].top_k) == (8, 2 * before.moe_layers[0].top_k)
    np.testing.assert_allclose(after(TOKENS)[0], before(TOKENS)[0], atol=1e-5)


@pytest.mark.slow
def test_the_copies_of_an_expert_come_apart_without_any_noise_or_drops(tmp_path):
    source, _ = with_random_router_biases(tmp_path)
    model = warm_start(source, "model.moe.num_experts=8", "train.steps=6").model()
    (routing,) = model.route(TOKENS)
    chosen = np.sort(routing.experts, -1)
    assert (chosen[..., ::2] // 2 != chosen[..., 1::2] // 2).any()  # Some token has one copy without the other.


class Same(moe.TopKRouter):
    pass


def test_a_subclass_of_the_router_gets_the_options_that_keep_its_gates():
    keys = {"router": Same, "top_k": 1, "router_options": {"expert_groups": 2, "top_groups": 1}}
    source, given = (load_config({"model.moe": own}) for own in (keys, {"router": Same, "num_experts": 16}))
    options = inherited_keys(source, given)["moe"]["router_options"]
    assert (options["normalize"], options["scores_per_group"]) == (False, 4)


def test_more_experts_that_cannot_keep_the_logits_are_refused_or_warned_of(tmp_path, capsys):
    def check(source, *words):
        config = resolve(load_config(None, [f"init_from={source.path}", *words]))
        WarmStart(config, abstract_model(config.model), None)

    source, _ = with_random_router_biases(tmp_path)
    check(source, "model.moe.num_experts=8", "model.moe.top_k=2")
    assert "first gets those of its 1 best expert, where it had 2" in capsys.readouterr().err
    for words, message in [
        (["model.moe.num_experts=6"], "must be a multiple of 4"),
        (["model.moe.num_experts=2"], "see moe.prune_experts"),
        (["model.moe.num_experts=8", "model.moe.router=hash"], "HashRouter cannot be given more experts"),
        (["model.moe.num_experts=8", "model.lora.rank=2"], "Upcycle in a run of its own"),
    ]:
        with pytest.raises(moe.UsageError, match=message):
            check(source, *words)
