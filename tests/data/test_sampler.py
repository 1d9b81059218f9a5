from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.data import sampler
from tests.helpers import make_mesh


def training_index(windows, step, **options):
    return sampler.training_starts([sampler.Source("", 0, windows + 1, Fraction(1))], step, seq_len=1, **options)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 9))
def test_a_mix_keeps_to_its_weights_at_every_point_whatever_the_batch_size(weights, batch_size):
    sources = [sampler.Source("", 1000 * n, 801, Fraction(weight, sum(weights))) for n, weight in enumerate(weights)]

    def drawn(batch_size, steps):
        batches = (
            sampler.training_starts(sources, s + 1, seed=0, batch_size=batch_size, seq_len=2) for s in range(steps)
        )
        return np.concatenate(list(batches))

    starts = drawn(sum(weights), 1)
    assert np.bincount(starts // 1000).tolist() == weights
    assert len(set(starts)) == len(starts)
    assert drawn(batch_size, 30)[: len(starts)].tolist() == starts[: 30 * batch_size].tolist()
    for draws in (0, 1, batch_size, len(starts)):
        counts = np.bincount(starts[:draws] // 1000, minlength=len(weights)).tolist()
        assert draws > len(starts) or sampler.times_drawn([source.share for source in sources], draws) == counts
    for number, source in enumerate(sources):
        ahead = np.cumsum(starts // 1000 == number) - float(source.share) * np.arange(1, len(starts) + 1)
        assert np.abs(ahead).max() < 2


@pytest.mark.parametrize("at_once", [100, 5, 4, 3, 1])
def test_each_epoch_visits_each_window_once_in_its_own_order(at_once, monkeypatch):
    monkeypatch.setattr(sampler, "SHUFFLED_AT_ONCE", at_once)

    def order(seed, steps):
        return np.concatenate([training_index(10, step, seed=seed, batch_size=4) for step in steps]).tolist()

    drawn = order(0, range(1, 6))
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert order(0, [4]) == drawn[12:16]
    assert at_once == 1 or drawn[:10] != drawn[10:]
    assert at_once == 1 or order(1, range(1, 6)) != drawn


def test_a_batch_of_a_vast_corpus_comes_from_all_over_it():
    index = training_index(10**12, 10**6, seed=0, batch_size=64)
    assert set(index * 4 // 10**12) == {0, 1, 2, 3}


def test_each_device_reads_only_its_own_windows():
    class Tokens:
        def __getitem__(self, places):
            asked.append(places[:, 0].tolist())
            return places

    asked, layout = [], jax.NamedSharding(make_mesh(data=2), jax.P("data"))
    windows = sampler.read_windows(Tokens(), np.array([6, 0, 2, 14]), 2, layout)
    assert (windows.tolist(), asked) == ([[6, 7, 8], [0, 1, 2], [2, 3, 4], [14, 15, 16]], [[6, 0], [2, 14]])


@pytest.mark.parametrize(("most", "windows"), [(None, list(range(10))), (5, [0, 2, 4, 6, 8]), (1, [0])])
def test_evaluation_counts_each_window_once(most, windows):
    batches = sampler.evaluation_indices(10, batch_size=4, most=most)
    assert [window for index, real in batches for window in index[real]] == windows


def test_prefetch_keeps_the_order():
    assert list(sampler.prefetch(lambda step: -step, range(1, 6))) == [-1, -2, -3, -4, -5]
