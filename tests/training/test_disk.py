"""The room that checkpoints need, against a plain loop over a run's steps."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.errors import UsageError
from moe.training import disk
from tests.training.small import small_config, train

intervals = st.none() | st.integers(1, 7)


@given(st.integers(1, 30), intervals, intervals, st.none() | st.integers(1, 3), st.booleans(), st.integers(0, 30))
def test_it_counts_every_save_until_old_ones_are_deleted(steps, every, eval_every, keep, keep_best, done):
    keys = {"checkpoint.every": every, "checkpoint.keep": keep, "train.eval_every": eval_every, "train.steps": steps}
    config = small_config("x", *(f"{key}={value or 'null'}" for key, value in keys.items()))
    config = config.model_copy(update={"checkpoint": config.checkpoint.model_copy(update={"keep_best": keep_best})})
    held = most = start = int(done > 0)
    for step in range(done + 1, steps + 1):
        if step == steps or (every and step % every == 0) or (keep_best and eval_every and step % eval_every == 0):
            most = max(most, held + 1)
            held = held + 1 if keep is None else min(held + 1, keep + keep_best)
    assert disk.further_checkpoints(config, [done] * start, None) == most - start


def test_a_disk_that_is_too_small_is_refused_before_the_first_step(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=300_000))  # Four and a bit.
    with pytest.raises(UsageError, match=r"for 5 checkpoints at once.*checkpoint\.keep=1"):
        train(small_config(tmp_path / "run", "checkpoint.every=1"))
    assert not (tmp_path / "run/metrics.jsonl").exists()
    assert train(small_config(tmp_path / "run", "checkpoint.every=1", "checkpoint.keep=2"))["step"] == 6
