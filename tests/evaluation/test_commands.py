import json
import math

import jax
import numpy as np
import pytest
from flax import nnx

import moe
from moe import cli
from moe.data.tokenizer import train_bpe
from moe.model import generation
from tests.training.small import FIXTURES

RUN = str(FIXTURES / "run_v1")
TEXTS = ["Fellow citizens", "a", "The state of the union is strong, très strong.", "of", "the people"]


@pytest.fixture
def run(capsys):
    def run(*words, code=0):
        assert cli.main(list(map(str, words))) == code
        return capsys.readouterr()[bool(code)]

    return run


def records(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_eval_equals_a_plain_loop_in_any_order_batch_size_and_mesh(run, tmp_path):
    model, nats = moe.load(RUN), 0.0
    for ids in (list(f"\n{text}\n".encode()) for text in TEXTS):
        for first in range(0, len(ids) - 1, 16):
            window = ids[first : first + 17]
            log_probs = jax.nn.log_softmax(model([np.resize(window, 16)])[0][0])
            nats -= sum(float(log_probs[place, target]) for place, target in enumerate(window[1:]))
    size = sum(len(text.encode()) + 1 for text in TEXTS)

    forward, backward = records(tmp_path / "a.jsonl", TEXTS), records(tmp_path / "b=.jsonl", TEXTS[::-1])
    options = "--seq-len=16", "--json", "--capacity-factors"
    dropless, tight = json.loads(run("eval", RUN, forward, "mesh.data=1", "--batch-size=4", *options, "none,0.5"))[
        "results"
    ]
    (other,) = json.loads(run("eval", RUN, backward, *options, "none", "mesh.expert=2"))["results"]
    for result in (dropless, other):
        assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-6)
        assert result["perplexity"] == pytest.approx(math.exp(nats / size), rel=1e-5)
        assert (result["tokens"], np.sum(result["layers"]["kept"][0]), result["drop_rate"]) == (size, 2 * size, 0)
    assert dropless["layers"] == other["layers"]
    assert tight["drop_rate"] > 0.2
    assert tight["loss"] != dropless["loss"]
    table = run("eval", RUN, forward, "mesh.data=1", "--batch-size=4", "--seq-len=16", "--capacity-factors=0.5")
    assert table.splitlines()[-1].split()[:2] == ["0.5", f"{tight['loss']:.4f}"]


def test_padding_buys_no_slots_in_eval(run, tmp_path):
    options = (
        records(tmp_path / "a.jsonl", TEXTS[2:3]),
        "mesh.data=1",
        "--batch-size=1",
        "--json",
        "--capacity-factors=0.75",
    )
    (short,), (long,) = (json.loads(run("eval", RUN, *options, f"--seq-len={n}"))["results"] for n in (48, 256))
    assert short["layers"] == long["layers"]
    assert short["drop_rate"] > 0.2
    assert short["loss"] == pytest.approx(long["loss"], rel=1e-6)


@pytest.mark.slow
def test_generate_takes_a_capacity_at_the_runs_length(run):
    words = "--prompt=of", "--temperature=0", "--max-new-tokens=12", "--json", "mesh.data=1", "--capacity-factor=0.25"
    options = {"max_new_tokens": 12, "temperature": 0, "capacity_factor": 0.25, "group_length": 16}
    assert [json.loads(run("generate", RUN, *words))["tokens"]] == moe.generate(moe.load(RUN), [list(b"of")], **options)


def test_a_chat_continues_the_text_of_the_template(run, tmp_path):
    pytest.importorskip("jinja2")
    model, tokenizer = moe.Transformer(257, 8, 1, 2, rngs=nnx.Rngs(0)), train_bpe(["a b"], 0, 257)
    moe.hf.save(model, folder := tmp_path / "model")
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ '>' if add_generation_prompt }}"
    (folder / "chat_template.jinja").write_text(template)
    words = "--chat", "--system=brief", "--prompt=hi", "--temperature=0", "--max-new-tokens=6", "--json", "mesh.data=1"
    prompt = tokenizer.encode("system: brief;user: hi;>").ids
    want = moe.generate(model, [prompt], max_new_tokens=6, temperature=0)
    assert [json.loads(run("generate", folder, *words))["tokens"]] == want
    record = {"instruction": "hi", "output": "unseen", "chat_template_kwargs": {"mode": "system: brief;"}}
    (file := tmp_path / "prompts.jsonl").write_text(json.dumps(record))
    (folder / "chat_template.jinja").write_text("{{ mode }}" + template)
    assert [json.loads(run("generate", folder, "--prompts", file, *words[3:]))["tokens"]] == want
    assert "--system needs --chat" in run("generate", folder, *words[1:], code=2)


def test_generate_returns_the_prompts_in_order(run, tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes("the people\r\n\r\né\r\n".encode("utf-16"))
    words = "--prompt=of", "--prompts", file, "--temperature=0", "--max-new-tokens=4", "--json"
    results = [json.loads(line) for line in run("generate", RUN, *words).splitlines()]
    assert [result["prompt"] for result in results] == ["of", "the people", "é"]
    want = moe.generate(moe.load(RUN), [list(r["prompt"].encode()) for r in results], max_new_tokens=4, temperature=0)
    assert [result["tokens"] for result in results] == want
    assert results[0]["completion"] == bytes(want[0]).decode(errors="replace")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval RUN", "needs DATA"),
        ("eval nowhere TEXT", "nowhere is no run folder"),
        ("eval runs/absent TEXT", "runs/absent is no run folder"),
        ("eval RUN date=2024/*.parquet", "matches nothing"),
        ("eval RUN missing.txt", "missing.txt does not exist"),
        ("eval RUN TEXT --capacity-factors=0", "--capacity-factors must be"),
        ("eval RUN TEXT train.steps=1", "train.steps does not apply"),
        ("eval RUN TEXT model.d_model=64", "does not fit the config"),
        ("generate RUN hello", "Give a prompt as --prompt"),
        ("generate RUN --capacity-factor=half", "takes a number or none"),
        ("generate RUN --capacity-factor=1 model.moe.drop=priority", "generates only dropless"),
        ("generate RUN model.moe.capacity_factor=0.1", "Give --capacity-factor"),
        ("generate RUN --temperature=-1", "temperature must be"),
    ],
)
def test_mistakes_are_named(run, words, message):
    names = {"RUN": RUN, "TEXT": FIXTURES / "corpus.txt"}
    assert message in run(*(names.get(word, word) for word in words.split()), code=2)


def test_generate_takes_a_run_and_text_and_gives_the_models_own_log_probabilities():
    options = {"max_new_tokens": 6, "temperature": 0.5, "top_k": 3, "overrides": {"mesh.data": 1}}
    (text,), (row,) = moe.generate(RUN, ["of the"], **options), moe.generate(RUN, ["of the"], **options, log_probs=True)
    assert text == row["completion"] == bytes(row["tokens"]).decode(errors="replace")
    assert moe.generate(RUN, [list(b"of the")], **options) == [row["tokens"]]
    log_probs = jax.nn.log_softmax(moe.load(RUN)([list(b"of the") + row["tokens"]])[0][0])
    np.testing.assert_allclose(row["log_probs"], log_probs[np.arange(5, 11), np.array(row["tokens"])], atol=1e-5)
    with pytest.raises(moe.UsageError, match="Put a single one in a list"):
        moe.generate(RUN, "of the")
    with pytest.raises(moe.UsageError, match="needs tokenizer="):
        moe.generate(moe.load(RUN), ["of the"])


def test_a_single_prompt_is_printed_as_it_comes_and_in_whole_characters(monkeypatch, capsys):
    printed = []

    def picks(*_):
        for byte in "é好!".encode():
            yield np.array([[byte]]), np.zeros((1, 1))
            printed.append(capsys.readouterr().out)

    monkeypatch.setattr(generation, "_picks", picks)
    assert cli.main(["generate", RUN, "--prompt=of", "mesh.data=1"]) == 0
    assert [*printed, capsys.readouterr().out] == ["of", "é", "", "", "好", "!", "\n"]
