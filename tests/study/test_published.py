import csv
import functools
import math

import jax
import numpy as np
import pytest
from flax import nnx

import moe
from experiments.capacity import published
from experiments.pruning import compare
from moe.data.tokenizer import train_bpe


@pytest.mark.slow
def test_the_study_of_a_published_model_with_a_small_one(tmp_path, capsys, monkeypatch):
    model = moe.Transformer(
        300, 8, 1, 2, moe=lambda **own: moe.MoE(d_hidden=8, num_experts=16, top_k=2, **own), rngs=nnx.Rngs(0)
    )
    moe.hf.save(model, tmp_path / "small")
    tokenizer = train_bpe(["the state of the union"], 0, 300)
    tokenizer.save(str(tmp_path / "small/tokenizer.json"))
    for index in range(8):
        (tmp_path / f"{index}.txt").write_text(f"Number {index**9} of the union, and all its states. " * 3)
    monkeypatch.setattr(published, "default_folder", lambda: tmp_path)
    words = f"--model={tmp_path / 'small'} --batches=1 --seq-len=16 --factors=1 --out={tmp_path / 'out.csv'}"
    published.main(words.split())

    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    ids = published.passages(tokenizer, 8, 17)
    model.eval()
    picked = np.take_along_axis(np.asarray(jax.nn.log_softmax(model(ids[:, :-1])[0])), ids[:, 1:, None], -1)
    assert [float(row["bits"]) for row in rows[:8]] == pytest.approx(-picked.sum((1, 2)) / math.log(2), rel=1e-5)
    dropless, one, two, *others = rows[::8]
    assert float(dropless["device_imbalance"]) > float(one["device_imbalance"]) >= float(two["device_imbalance"])
    assert all(float(row["device_imbalance"]) >= 1 for row in others)
    assert float(dropless["busiest_device"]) > 1 >= max(float(row["busiest_device"]) for row in others)
    assert len({row["drop_rate"] for row in others}) == 5
    assert "| 0.000 ± 0.000 | 0.0% |" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_comparison_of_pruning_with_a_small_model(tmp_path, capsys):
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=8, top_k=2)
    moe.hf.save(moe.Transformer(300, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0)), tmp_path / "small")
    train_bpe(["the state of the union"], 0, 300).save(str(tmp_path / "small/tokenizer.json"))
    compare.main(
        f"--model={tmp_path / 'small'} --passages=3 --seq-len=16 --shares 1 0.5 --out={tmp_path / 'a'}".split()
    )
    bits = np.array([float(row["bits"]) for row in csv.DictReader((tmp_path / "a").read_text().splitlines())])
    unpruned, all_kept, half_kept = np.split(bits.reshape(7, 6), [1, 4])
    np.testing.assert_allclose(all_kept, unpruned.repeat(3, 0), rtol=1e-5)
    assert (abs(half_kept - unpruned).max(1) > 0.01).all()
    assert "| REAP minus requests |" in capsys.readouterr().out
