"""Exports, through `AutoTokenizer` and `AutoModelForCausalLM`."""

import copy
import functools
import json

import filelock
import numpy as np
import pytest
from flax import nnx

import moe
from moe import cli
from moe.data.tokenizer import train_bpe
from moe.hf import matching, settings
from moe.hf.families import FAMILIES
from moe.hf.writing import pin_tokenizer_class
from moe.model import weights
from tests.hf import families
from tests.hf.families import TOKENS, transformers
from tests.training.small import FIXTURES, train_small

TEXT = "In 1917, très   strong\n"
PLAIN = "model.moe.router_options={noise: 0, bias_update_rate: 0}"
SIGMOID = {"score": "sigmoid"}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("layer", "router", "options", "family"),
    [
        ({"shared_experts": 2}, {}, {}, "qwen2_moe"),
        ({}, SIGMOID | {"bias_update_rate": 0.1}, {}, "glm4_moe"),
        ({"shared_experts": 1}, SIGMOID, {"latent_attention": {"kv_rank": 4, "rope_dim": 2}}, "deepseek_v3"),
        ({}, {}, {"dense_layers": [0], "attention_bias": "qkv"}, "llama"),
        ({}, SIGMOID | {"scale": 2, "expert_groups": 4, "top_groups": 3}, {"norm_epsilon": 1}, "glm4_moe"),
        ({}, {}, {"dense_layers": [0], "num_heads": 3, "head_dim": 4}, "mistral"),
    ],
    ids=str,
)
def test_a_model_of_our_own_takes_a_family_that_has_more_parts(layer, router, options, family, tmp_path):
    layer = functools.partial(
        moe.MoE, d_hidden=8, num_experts=4, top_k=2, router=functools.partial(moe.TopKRouter, **router), **layer
    )
    model = moe.Transformer(96, 16, 1, moe=layer, **{"num_heads": 2} | options, rngs=nnx.Rngs(0))
    weights.assign(model, {name: np.float32([0, 0.3, 0, -0.2]) for name in weights.named(model) if "selection" in name})
    model.eval()
    moe.hf.save(model, tmp_path)
    assert config_of(tmp_path)["model_type"] == family
    want = model(TOKENS)[0]
    np.testing.assert_allclose(families.logits(families.read(tmp_path)), want, atol=1e-4)
    np.testing.assert_allclose(moe.hf.load(tmp_path)(TOKENS)[0], want, atol=1e-5)


@pytest.mark.parametrize("case", families.CASES)
def test_transformers_accepts_the_config_of_any_export_with_odd_heads(case):
    family, options = families.CASES[case]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(families.SIZES | options)).to_dict()
    odd = settings.from_config(config | {"hidden_size": 30, "head_dim": config.get("head_dim") or 8})
    if case in ("llama with biases", "olmoe", "deepseek-v2"):  # No other family has their options.
        with pytest.raises(moe.UsageError, match=r"num_heads must divide|head_dim must be"):
            matching.matching_config(settings.abstract_model(odd), family)
    else:
        written = matching.matching_config(settings.abstract_model(odd), family)
        transformers.CONFIG_MAPPING[written["model_type"]].from_dict(written)


@pytest.mark.slow
def test_the_command_exports_a_byte_level_run_with_a_tokenizer_and_its_context(tmp_path, capsys):
    train_small(tmp_path / "run", PLAIN, "train.steps=2")
    assert "export" not in capsys.readouterr().out.replace(str(tmp_path), "")
    out = tmp_path / "out"
    assert cli.main(["export", str(tmp_path / "run"), str(out)]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer(TEXT).input_ids == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT
    assert config_of(out)["max_position_embeddings"] == 16
    np.testing.assert_allclose(families.logits(families.read(out)), moe.load(tmp_path / "run")(TOKENS)[0], atol=1e-4)
    options = {"capacity_factors": [None], "seq_len": 16, "overrides": {"mesh.data": 1}}
    (ours,), (back,) = (moe.evaluate(model, FIXTURES / "corpus.txt", **options) for model in (tmp_path / "run", out))
    assert back["bits_per_byte"] == pytest.approx(ours["bits_per_byte"], rel=1e-5)

    for steps in (1, 2):  # A run that starts from the export reads bytes too, also once it resumes.
        train_small(tmp_path / "again", PLAIN, f"init_from={out}", f"train.steps={steps}")
    assert cli.main(["export", str(tmp_path / "again"), str(half := tmp_path / "half"), "--dtype=bfloat16"]) == 0
    assert {str(array.dtype) for array in families.read(half).parameters()} == {"torch.bfloat16"}


@pytest.mark.slow
def test_a_model_that_no_family_fits_is_named_before_training_and_before_its_weights_are_read(tmp_path, capsys):
    train_small(tmp_path / "run", "train.steps=2")
    said = capsys.readouterr().out
    assert said.index("moe export will refuse this model") < said.index("Compiling")
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 2
    assert "mixtral cannot have moe.router_options.selection_bias=True" in capsys.readouterr().err


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    config = transformers.AutoConfig.for_model("llama", **families.SIZES | {"vocab_size": 300, "num_hidden_layers": 2})
    config.update({"max_position_embeddings": 8, "router_aux_loss_coef": 0.07, "bos_token_id": 0, "eos_token_id": 0})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = train_bpe([(FIXTURES / "corpus.txt").read_text(), TEXT * 50], 0, 300)
    transformers.GPT2Tokenizer(tokenizer_object=tokenizer).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ messages }}")
    (folder / "tokenizer.model").write_text("kept as it is")
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_in_any_family_the_tokenizer_splits_text_as_its_source_does(family, source, tmp_path):
    """`AutoTokenizer` may rebuild a tokenizer in the style of the model's family."""
    moe.hf.hub.copy_companions(source, tmp_path)
    pin_tokenizer_class(tmp_path)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    got, want = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (tmp_path, source))
    assert (got(TEXT).input_ids != want(TEXT).input_ids) == FAMILIES[family].imposes_tokenizer
    assert got.eos_token_id == 0


@pytest.mark.slow
def test_an_upcycled_run_with_a_longer_context_keeps_all_that_its_source_had(source, tmp_path):
    keys = {"init_from": source, "run_dir": tmp_path / "run", "data.path": FIXTURES / "corpus.txt", "mesh.data": 1}
    keys |= {"model": {"moe_every": 2, "moe.num_experts": 4}, "train": {"steps": 2, "seq_len": 16, "sample_tokens": 0}}
    run = moe.train(None, keys | {"model.rope_scaling": {"type": "yarn", "factor": 4, "original_length": 8}})
    moe.hf.save(run.model(), out := tmp_path / "out", like=run)
    config, theirs = config_of(out), families.read(out)
    assert (config["model_type"], config["max_position_embeddings"], config["router_aux_loss_coef"]) == (
        "qwen2_moe",
        32,
        0.07,
    )
    assert (out / "tokenizer.model").exists()
    assert (out / "additional_chat_templates/tools.jinja").exists()
    got, want = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (out, source))
    assert got(TEXT).input_ids == want(TEXT).input_ids
    assert theirs.generation_config.eos_token_id == got.eos_token_id == 0
    np.testing.assert_allclose(families.logits(theirs), run.model()(TOKENS)[0], atol=1e-4)


@pytest.mark.slow
def test_a_fine_tuned_chat_model_renders_chats_as_its_source_does(tmp_path):
    source = families.make_chat_model(tmp_path / "source")
    keys = {"init_from": tmp_path / "source", "run_dir": tmp_path / "run", "data.path": FIXTURES / "corpus.txt"}
    keys |= {"mesh.data": 1, "data.start_token": None, "train": {"steps": 1, "seq_len": 16, "sample_tokens": 0}}
    run = moe.train(None, keys | {"model.rope_scaling": {"type": "yarn", "factor": 2, "original_length": 4096}})
    moe.hf.save(run.model(), tmp_path / "out", like=run.path / "checkpoints/1")
    got, chat = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), [{"role": "user", "content": "the"}]
    assert got.apply_chat_template(chat, tokenize=False) == source.apply_chat_template(chat, tokenize=False)
    assert got.model_max_length == 8192


def test_the_next_export_clears_away_what_a_killed_one_left(tmp_path):
    model = moe.Transformer(8, 8, 1, 2, rngs=nnx.Rngs(0))
    (draft := tmp_path / ".out.draft/model").mkdir(parents=True)
    (draft / "0").write_text("half a shard")
    with filelock.FileLock(draft.with_name("lock")), pytest.raises(moe.UsageError, match="Another export is writing"):
        moe.hf.save(model, tmp_path / "out")
    assert (draft / "0").exists()
    moe.hf.save(model, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["config.json", "model.safetensors", "out"]
