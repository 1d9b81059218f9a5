"""`moe.inspect`, against a loop over tokens and against `moe.evaluate`."""

import collections
import functools
import itertools
import json
import re
import shutil

import numpy as np
import pytest
from flax import nnx
from tokenizers import Tokenizer, decoders, models

import moe
from moe import cli
from moe.data.tokenizer import train_bpe
from tests.helpers import slow_if
from tests.training.small import FIXTURES, train_small

HOSTILE = "</script><img src=x onerror=alert(1)> CONTENT é"
SCRIPTS = "Съешь ещё السَّلَامُ عليكم 混合专家 👍🏽 \ufffd a"
TEXTS = {"a.txt": "the state of the union is the state of the people", "<b>$x$.txt": HOSTILE}


@pytest.fixture
def files(tmp_path):
    for name, text in TEXTS.items():
        (tmp_path / name).write_text(text)
    return [tmp_path / name for name in TEXTS]


def model_with(vocab_size=256, **options):
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2, capacity_factor=0.75, **options)
    return moe.Transformer(vocab_size, 8, 2, 2, moe=layer, rngs=nnx.Rngs(0))


def content_of(page):
    text = page.read_text()
    assert (text.count("</script>"), text.count("<img src")) == (2, 0)
    assert not re.search(r"https?:|src=\"(?!data:)", text)
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def test_the_counts_equal_a_loop_over_tokens(files):
    model = model_with(count_padding=False)
    found = moe.inspect(model, files, tokenizer="bytes", seq_len=64)
    want = collections.defaultdict(collections.Counter)
    for number, text in enumerate(TEXTS.values()):
        ids = list(f"\n{text}".encode())
        for layer, routing in enumerate(model.route([np.resize(ids, 64)], [np.arange(64) < len(ids)])):
            for place, (id_, experts, kept) in enumerate(
                zip(ids, routing.experts[0].tolist(), routing.kept[0].tolist(), strict=False)
            ):
                want["together"].update((layer, *pair) for pair in itertools.product(experts, experts))
                want["tokens_dropped_by_position"][layer, place] += not any(kept)
                for expert, is_kept in zip(experts, kept, strict=True):
                    want["requested_by_token"][layer, id_, expert] += 1
                    want["requested_by_set"][number, layer, expert] += 1
                    want["kept"][layer, expert] += is_kept
                    for name, index in {
                        "dropped_by_token": id_,
                        "dropped": expert,
                        "dropped_by_position": place,
                    }.items():
                        want[name][layer, index] += not is_kept
    for name, counts in want.items():
        assert (
            {tuple(index): getattr(found, name)[*index] for index in np.argwhere(getattr(found, name))} == +counts != {}
        )

    assert found.sets == list(TEXTS)
    assert ["".join(own.tokens) for own in found.excerpts] == [f"\n{text}" for text in TEXTS.values()]
    whole = "".join(TEXTS.values())
    expert = found.requested_by_token[1, ord("t")].argmax()
    (t,) = [own for own in found.specialities(1, expert, 99) if own.text == "t"]
    assert (t.seen, t.share) == (whole.count("t"), want["requested_by_token"][1, ord("t"), expert] / whole.count("t"))
    assert all(
        own.seen >= 5 and own.share == want["dropped_by_token"][0, own.id] / 2 / own.seen
        for own in found.most_dropped(0)
    )


@pytest.mark.parametrize(
    "options",
    [
        slow_if(False, {"drop": "reroute"}),
        slow_if(True, {"null_experts": 2}),
        slow_if(True, {"router": moe.ThresholdRouter}),
        slow_if(True, {"router": moe.ExpertChoiceRouter}),
    ],
    ids=str,
)
def test_it_agrees_with_evaluation_under_other_routers_and_rules(options, files):
    model, settings = model_with(**options), {"tokenizer": "bytes", "seq_len": 16}
    (row,) = moe.evaluate(model, files, capacity_factors=[0.5], **settings)
    found = moe.inspect(model, {"both": files}, capacity_factor=0.5, **settings)
    for name in ("requested", "kept", "dropped"):
        assert getattr(found, name).tolist() == row["layers"][name]
    assert found.tokens_dropped_by_position.sum() == np.sum(row["layers"]["tokens_dropped"])
    if "null_experts" in options:
        assert (found.null + found.requested.sum(1)).tolist() == [2 * row["tokens"]] * 2
    if options.get("router") is moe.ExpertChoiceRouter:
        assert found.unchosen.tolist() == np.sum(row["layers"]["tokens_dropped"], 1).tolist() != [0, 0]


def test_the_page_holds_users_text_as_text(files, tmp_path):
    found = moe.inspect(model_with(count_padding=False), files, tokenizer="bytes", seq_len=64)
    found.save(tmp_path / "page.html")
    content = content_of(tmp_path / "page.html")
    texts = {own["set"]: "".join(text for text, *_ in own["tokens"])[1:] for own in content["excerpts"]}
    assert texts == TEXTS
    for layer, own in enumerate(content["layers"]):
        slots = [slot for excerpt in own["routings"] for token in excerpt for slot in token["slots"]]
        assert (
            np.bincount([expert for expert, _, asked in slots if asked < 0], minlength=4).tolist()
            == found.dropped[layer].tolist()
        )


@pytest.mark.slow
def test_a_run_is_inspected_on_its_held_out_text_and_against_its_checkpoints(tmp_path, capsys):
    run = train_small(tmp_path / "run", "checkpoint.keep=null", "model.moe.router_options={}", "data.val_fraction=0.2")
    found = moe.inspect(run, overrides={"mesh.data": 1})
    assert (found.seen.sum(), found.facts["Capacity factor"]) == (run.summary["val_tokens"], "1.0")
    rows = np.reshape([ord(token) for own in found.excerpts for token in own.tokens], (-1, 16))
    first, last = (
        moe.load(run.path / f"checkpoints/{step}").route(rows)[0].experts.reshape(-1, 2).tolist() for step in (2, 6)
    )
    shared = np.mean([len({*one} & {*other}) / 2 for one, other in zip(first, last, strict=True)])
    assert (list(found.agreement), found.agreement[2], found.agreement[6]) == ([2, 4, 6], pytest.approx([shared]), [1])
    assert shared < 1

    words = ["inspect", str(run.path), "mesh.expert=2", "model.moe.drop=paced", "--capacity-factor=0.5"]
    assert cli.main([*words, f"--out={tmp_path / 'page.html'}"]) == 0
    content = content_of(tmp_path / "page.html")
    assert (content["facts"]["Drop rule"], content["facts"]["Capacity factor"]) == ("paced", "0.5")
    assert content["settling"].startswith("data:image/png")

    for file in (run.path / "checkpoints/2/model").rglob("d/*"):
        file.write_bytes(b"cut")
    damaged = moe.inspect(run, overrides={"mesh.data": 1})
    assert (damaged.damaged_steps, damaged.agreement) == ([2], {4: found.agreement[4], 6: 1})
    assert "Step 2 is left out" in capsys.readouterr().err

    # Step 4 is inspected in place of the last, and must not go by that one's number.
    shutil.rmtree(run.path / "checkpoints/6/model")
    with pytest.warns(UserWarning, match="Step 4 is loaded instead"):
        damaged = moe.inspect(run, overrides={"mesh.data": 1})
    assert (damaged.damaged_steps, damaged.agreement) == ([2, 6], {4: 1})
    with pytest.raises(moe.UsageError, match="No set fills a window of 4,096"), pytest.warns(UserWarning):
        moe.inspect(run, overrides={"mesh.data": 1}, seq_len=4096)


def with_byte_fallback():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(128, 256)} | {"a": 0, " ": 1, "<|endoftext|>": 2}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer", [lambda: "bytes", lambda: train_bpe([SCRIPTS], 0, 275), with_byte_fallback], ids=["bytes", "BPE", "SP"]
)
def test_no_character_is_lost_at_the_edge_of_a_window(tokenizer, tmp_path):
    documents = [SCRIPTS, "好", SCRIPTS[::-1]]  # The end of the first waits for a row to share.
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in documents))
    found = moe.inspect(model_with(384), tmp_path / "a.jsonl", tokenizer=tokenizer(), seq_len=7)
    text = "".join(token for own in found.excerpts for token in own.tokens)
    assert re.split(r"\n|<\|endoftext\|>", text) == ["", *documents]
    spelled = "".join(found.spell(id_) for own in found.excerpts for id_ in own.ids)
    assert re.sub(rb"<0x(..)>", lambda byte: bytes([int(byte[1], 16)]), spelled.encode()).decode() == text


@pytest.mark.slow
def test_held_out_windows_that_lie_apart_show_the_characters_that_they_cut(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 2000)))  # Of three bytes each, and no two alike.
    (tmp_path / "a.txt").write_text(text)
    keys = f"data.path={tmp_path / 'a.txt'}", "data.val_fraction=0.2", "train.eval_tokens=128"
    found = moe.inspect(train_small(tmp_path / "run", *keys, "model.moe.router_options={}"), overrides={"mesh.data": 1})
    assert len(found.excerpts) == 8
    for excerpt in found.excerpts[1:]:  # The held-out text itself begins inside a character.
        start = text.encode().index(bytes(excerpt.ids))
        assert "".join(excerpt.tokens) == text[start // 3 : (start + 15) // 3 + 1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("llama corpus.txt", "is dense"),
        ("run_v1 corpus.txt --out=corpus.txt", "must be an .html file"),
        ("run_v1 corpus.txt --capacity-factor=0", "--capacity-factor must be"),
        ("run_v1 absent.txt", "absent.txt does not exist"),
    ],
)
def test_mistakes_are_named(words, message, monkeypatch, capsys):
    monkeypatch.chdir(FIXTURES)
    assert cli.main(["inspect", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_model_that_is_no_run_needs_data():
    with pytest.raises(moe.UsageError, match="has no held-out text"):
        moe.inspect(model_with())
