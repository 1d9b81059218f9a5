from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe.data import sampler
from moe.data.batch import Collator
from moe.data.dataset import Dataset, HeldOut, Source
from tests.helpers import make_mesh


def drawn(sizes, shares, steps, batch_size, seed=0):
    """Example i of source n is 10**13 * n + i."""
    turns = [turn for step in steps for turn in sampler.turns(shares, (step - 1) * batch_size, batch_size)]
    return np.array([10**13 * n + sampler.shuffled_index(before, sizes[n], seed) for n, before in turns])


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 9))
def test_a_mix_keeps_to_its_weights_at_every_point_whatever_the_batch_size(weights, batch_size):
    sizes, shares = [400] * len(weights), [Fraction(weight, sum(weights)) for weight in weights]
    examples = drawn(sizes, shares, [1], sum(weights))
    sources = examples // 10**13
    assert np.bincount(sources).tolist() == weights
    assert len(set(examples)) == len(examples)
    in_steps = drawn(sizes, shares, range(1, 31), batch_size)
    assert in_steps[: len(examples)].tolist() == examples[: 30 * batch_size].tolist()
    for draws in (0, 1, batch_size, len(examples)):
        counts = np.bincount(sources[:draws], minlength=len(weights)).tolist()
        assert draws > len(examples) or sampler.times_drawn(shares, draws) == counts
    for number, share in enumerate(shares):
        ahead = np.cumsum(sources == number) - float(share) * np.arange(1, len(examples) + 1)
        assert np.abs(ahead).max() < 2


@pytest.mark.parametrize("at_once", [100, 5, 4, 3, 1])
def test_each_epoch_visits_each_window_once_in_its_own_order(at_once, monkeypatch):
    monkeypatch.setattr(sampler, "SHUFFLED_AT_ONCE", at_once)

    def order(seed, steps):
        return drawn([10], [Fraction(1)], steps, 4, seed).tolist()

    first = order(0, range(1, 6))
    assert sorted(first[:10]) == sorted(first[10:]) == list(range(10))
    assert order(0, [4]) == first[12:16]
    assert at_once == 1 or first[:10] != first[10:]
    assert at_once == 1 or order(1, range(1, 6)) != first


def test_a_batch_of_a_vast_corpus_comes_from_all_over_it():
    index = drawn([10**12], [Fraction(1)], [10**6], 64)
    assert set(index * 4 // 10**12) == {0, 1, 2, 3}


def test_each_device_gets_its_rows_of_each_microbatch_and_each_example_is_read_once():
    class Examples:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            asked.append(index)
            return {"tokens": np.array([index, index + 1])}

    asked, layout = [], jax.NamedSharding(make_mesh(data=2, tensor=2), jax.P(None, "data"))
    data = Dataset([Source("", Examples(), 20, Fraction(1), "")], Collator(1), None, {}, "")
    batch = data.batch(2, 0, data.collate.shapes(2, 4, sharding=layout))
    want = drawn([20], [Fraction(1)], [2], 8).reshape(2, 4)
    assert (batch.tokens[..., 0].tolist(), batch.targets[..., 0].tolist()) == (want.tolist(), (want + 1).tolist())
    assert asked == [*want[:, :2].flat, *want[:, 2:].flat]


@pytest.mark.parametrize(("most", "examples"), [(None, list(range(10))), (5, [0, 2, 4, 6, 8]), (1, [0])])
def test_evaluation_counts_each_example_once(most, examples):
    held_out = HeldOut([{"tokens": np.array([n, 0])} for n in range(10)], Collator(1, is_padded=True), 10, "")
    assert [id_ for batch in held_out.batches(4, most) for id_ in batch.tokens[batch.mask]] == examples


def test_prefetch_keeps_the_order():
    assert list(sampler.prefetch(lambda step: -step, range(1, 6))) == [-1, -2, -3, -4, -5]
