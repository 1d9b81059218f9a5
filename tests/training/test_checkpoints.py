"""Checksums, damage, what is kept, and readers."""

import gc
import json
import math
import shutil
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.diagnostics.hlo import find_collectives
from moe.errors import Diverged, RunError
from moe.runs import checkpoint, record
from moe.runs.checkpoint import checksum
from moe.runs.store import Checkpoints
from moe.runtime.setup import quiet_logs
from tests.helpers import make_mesh

VALUES = np.random.default_rng(0).normal(size=(4, 60, 8)).astype(np.float32)


def plain_checksum(words):
    def mix(h):
        h = (h ^ h >> 16) * 0x85EBCA6B % 2**32
        h = (h ^ h >> 13) * 0xC2B2AE35 % 2**32
        return h ^ h >> 16

    return sum(mix(word ^ mix(place)) for place, word in enumerate(words.ravel().tolist(), 1)) % 2**32


@pytest.mark.parametrize("explicit", [False, True])
def test_a_checksum_is_the_same_on_any_mesh_and_gathers_nothing(explicit):
    with jax.set_mesh(mesh := make_mesh(explicit, expert=2, tensor=4)):
        split = jax.device_put(VALUES, jax.P("expert", None, "tensor"))
        assert checksum(split) == (plain_checksum(VALUES.view(np.uint32)), True)
        found = find_collectives(checkpoint._checksum_on_device.lower(split).compile().as_text(), mesh.shape)
    assert {c.kind for c in found} == {"all-reduce"}
    assert sum(c.bytes_sent for c in found) < 64


@given(st.integers(0, VALUES.size * 32 - 1))
def test_any_flipped_bit_changes_a_checksum(bit):
    damaged = VALUES.copy()
    damaged.view(np.uint32).flat[bit // 32] ^= 1 << bit % 32
    assert checksum(damaged).value != checksum(VALUES).value != checksum(VALUES[::-1]).value


def tree(step):
    return {"model": {"weights": jnp.asarray(VALUES + step), "count": jnp.int32(step), "key": jax.random.key(step)}}


def abstract():
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree(0))


def saved(folder, losses, **options):
    checkpoints = Checkpoints(folder, **options)
    for step, loss in enumerate(losses, 1):
        checkpoints.save(step, tree(step), {} if loss is None else {"val_loss": loss, "val_tokens": 9})
    checkpoints.wait()
    return checkpoints


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[int(position * len(data))] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize(
    "harm", [lambda p: flip(p, 0.5), lambda p: p.write_bytes(p.read_bytes()[:9]), lambda p: p.unlink()]
)
def test_whichever_file_is_harmed_wrong_values_never_load(tmp_path, harm, caplog, recwarn):
    quiet_logs()
    checkpoints, steps = saved(tmp_path / "c", [None, None]), set()
    for file in [file for file in checkpoints.path(2).rglob("*") if file.is_file() and file.stat().st_size]:
        whole = file.read_bytes()
        harm(file)
        found = checkpoints.newest_whole(abstract())
        chex.assert_trees_all_equal(found.trees["model"], tree(found.step)["model"])
        assert all("/2 is damaged: " in why for why in found.damaged.values())
        steps.add(found.step)
        file.write_bytes(whole)
    assert 1 in steps
    gc.collect()
    # JAX warns when it reads a compiled program that another worker is still writing.
    warned = [str(warning.message) for warning in recwarn if "compilation cache" not in str(warning.message)]
    assert (caplog.messages, warned) == ([], [])


def test_flipped_array_data_is_named(tmp_path):
    checkpoints = saved(tmp_path / "c", [None])
    flip(max(checkpoints.path(1).glob("model/ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size), 0.3)
    with pytest.raises(
        moe.UsageError, match=r"(?s)No checkpoint in .* is whole.*/1 is damaged: the checksum of model weights is wrong"
    ):
        checkpoints.newest_whole(abstract())


def test_the_last_few_and_the_best_are_kept_and_junk_does_not_count(tmp_path):
    (tmp_path / "c/9").mkdir(parents=True)
    checkpoints = saved(tmp_path / "c", [3.0, 1.0, 2.0, None, 1.5], keep=2, keep_best=True)
    assert (checkpoints.steps(), checkpoints.best()) == ([2, 4, 5, 9], (1.0, 2))


def test_what_is_not_finite_is_not_saved(tmp_path):
    with pytest.raises(Diverged, match="model weights is not finite"):
        Checkpoints(tmp_path).save(1, {"model": {"weights": jnp.array([1, math.inf])}}, {})
    assert list(tmp_path.iterdir()) == []


def test_a_save_that_fails_in_the_background_deletes_nothing(tmp_path, monkeypatch):
    class FullDisk:
        def result(self):
            raise OSError("No space left on device")

    checkpoints = saved(tmp_path / "c", [None], keep=1)
    monkeypatch.setattr(checkpoint.orbax(), "save_checkpointables_async", lambda *_, **__: FullDisk())
    checkpoints.save(2, tree(2), {})
    with pytest.raises(RunError, match=r"Could not save step 2.*No space left"):
        for _ in range(1000):
            checkpoints.check()
            time.sleep(0.01)
    assert checkpoints.newest_whole(abstract()).step == 1


def test_a_reader_whose_step_is_deleted_under_it_takes_the_new_one(tmp_path, monkeypatch):
    writer, load = saved(tmp_path / "c", [None], keep=1), checkpoint.orbax().load_checkpointables

    def overtaken(*arguments):
        if writer.steps() == [1]:
            writer.save(2, tree(2), {})
            writer.wait()
        return load(*arguments)

    monkeypatch.setattr(checkpoint.orbax(), "load_checkpointables", overtaken)
    found = Checkpoints(tmp_path / "c").newest_whole(abstract())
    assert (found.step, found.damaged) == (2, {})


def test_a_copied_step_another_type_and_a_newer_format_are_refused(tmp_path):
    checkpoints = saved(tmp_path / "c", [None])
    shutil.copytree(checkpoints.path(1), checkpoints.path(5))
    assert "holds step 1" in checkpoints.newest_whole(abstract()).damaged[5]
    halved = abstract()
    halved["model"]["weights"] = halved["model"]["weights"].update(dtype=jnp.float16)
    with pytest.raises(moe.UsageError, match=r"weights was float32\[4, 60, 8\] and is float16"):
        checkpoints.newest_whole(halved)

    marker = checkpoints.path(5) / record.MARKER
    newer = json.loads(marker.read_text())["custom_metadata"] | {"format_version": 2}
    marker.write_text(json.dumps({"custom_metadata": newer | {"digest": record.digest(newer)}}))
    with pytest.raises(moe.UsageError, match="format version 2"):
        checkpoints.newest_whole(abstract())
