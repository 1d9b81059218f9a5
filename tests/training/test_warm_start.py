import json
import shutil

import numpy as np
import pytest
from moe.sources.opening import open_model
from tokenizers import Tokenizer

import moe
from moe import cli
from moe.config.loading import load_config
from moe.data.tokenizer import train_bpe
from moe.training.resolving import resolve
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
    assert (out.config.eos_token_id, text.markers, text.stop_tokens, text.context) == (2, (1, 2), (2,), 2048)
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
