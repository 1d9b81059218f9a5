"""What travels between devices, and the room that it needs, against plain loops."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import moe
from moe import doctor
from moe.layers import exchange, traffic
from moe.layers.buffers import buffer_rows
from moe.model.cost import devices_per_token, even_fill
from moe.ops.dispatch import Choices
from moe.ops.table import TRANSPORTS
from moe.sharding import EXPERT_AXIS
from tests.helpers import make_mesh


def test_a_token_travels_once_to_each_device_that_keeps_it(monkeypatch):
    calls, sent, healthy = itertools.count(), collections.Counter(), traffic.ragged_all_to_all

    def counting(rows, output, input_offsets, send_sizes, *others, **options):
        way = ("there", "back")[next(calls)]

        def count(sender, sizes):
            sent.update({(way, int(sender), peer): int(size) for peer, size in enumerate(sizes)})

        jax.debug.callback(count, jax.lax.axis_index(EXPERT_AXIS), send_sizes.reshape(4, -1).sum(1))
        return healthy(rows, output, input_offsets, send_sizes, *others, **options)

    monkeypatch.setattr(traffic, "ragged_all_to_all", counting)
    # Enough tokens for the slices to be cut. Their mean makes the load uneven.
    x = np.random.default_rng(0).normal(1, size=(4, 61, 5)).astype(np.float32)
    with jax.set_mesh(make_mesh(expert=4)):
        layer = moe.MoE(5, 3, 12, 4, 0.75, rngs=nnx.Rngs(0))
        y, routing = jax.device_get((layer(x)[0], layer.route(x)))
        jax.effects_barrier()

    want = collections.Counter()
    for sender, place in np.ndindex(4, 61):
        for receiver in {int(expert) // 3 for expert in routing.experts[sender, place][routing.kept[sender, place]]}:
            want.update([("there", sender, receiver), ("back", receiver, sender)])
    assert +sent == want
    assert want.total() / 2 < 0.9 * routing.kept.sum()
    np.testing.assert_allclose(y, moe.MoE(5, 3, 12, 4, 0.75, rngs=nnx.Rngs(0))(x)[0], atol=1e-5)


@functools.cache
def there_and_back(transport, guests):
    """On 4 devices with 6 tokens and 2 experts each. An expert multiplies by its number."""
    sizes = {"batch": 1, "seq": 6, "sequences_per_group": 1, "capacity": 18, "slots": 3, "repeats": 3}
    buffers = buffer_rows(**sizes, num_experts=8, peers=4, guests=guests, in_rounds=transport == "rounds")

    def multiply(numbers, x, choices):
        return x * jnp.where(choices.kept, numbers[choices.experts] * choices.gates, 0).sum(1, keepdims=True)

    def trip(numbers, x, choices):
        module = nnx.Variable(numbers, logical_axes=("num_experts",))
        return exchange.apply_across_devices(
            multiply, module, x, choices, local=2, buffers=buffers, transport=transport
        )

    split = jax.P(EXPERT_AXIS)
    return jax.jit(jax.shard_map(trip, mesh=make_mesh(expert=4), in_specs=split, out_specs=split, check_vma=False))


@given(
    st.sampled_from([*((name, 0) for name in TRANSPORTS.names), ("ragged", 1)]),
    st.integers(0, 2**16),
    st.sampled_from([0.01, 1]),
)
def test_each_kept_choice_meets_its_token_and_its_gate(way, seed, evenness):
    rng = np.random.default_rng(seed)
    experts = rng.choice(8, (24, 3), p=rng.dirichlet([evenness] * 8)).astype(np.int32)
    x, gates = (rng.integers(1, 99, shape).astype(np.float32) for shape in ((24, 2), (24, 3)))
    kept = rng.random((24, 3)) < rng.choice([0, 0.5, 0.9, 1])
    want = np.zeros_like(x)
    for token, slot in np.argwhere(kept):
        want[token] += x[token] * gates[token, slot] * (experts[token, slot] + 1)
    np.testing.assert_array_equal(there_and_back(*way)(np.arange(1, 9), x, Choices(experts, gates, kept)), want)


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_no_routing_within_capacity_exceeds_the_buffers(seed):
    rng = np.random.default_rng(seed)
    batch, seq, group, capacity, slots, local, peers = map(int, rng.integers(1, [4, 5, 5, 7, 6, 4, 5]))
    experts, may_repeat = local * peers, bool(rng.integers(2))
    pool = int(rng.choice([size for size in range(1, experts + 1) if experts % size == 0]))
    buffers = buffer_rows(
        batch=batch,
        seq=seq,
        sequences_per_group=group,
        capacity=capacity,
        num_experts=experts,
        slots=slots,
        repeats=slots if may_repeat else 1,
        peers=peers,
        pool=pool,
    )

    liking = rng.dirichlet(np.full(experts, rng.choice([0.1, 10]))) + 1e-9
    taken, rows = collections.Counter(), collections.Counter()
    # As many expert axes side by side as it takes to meet each way that a group can lie across devices.
    for token in rng.permutation(group * peers * batch * seq):
        sequence = token // seq
        for expert in rng.choice(
            experts, slots if may_repeat else min(slots, experts), may_repeat, liking / liking.sum()
        ):
            if taken[sequence // group, expert // pool] < pool * capacity:
                taken[sequence // group, expert // pool] += 1
                sender = sequence // batch
                rows[sender, (sender // peers, expert // local), token] += 1

    def most(keys):
        return max(collections.Counter(keys).values())

    assert most(sender for sender, _, _ in rows) <= buffers.send
    assert most((sender, receiver) for sender, receiver, _ in rows) <= buffers.per_peer
    assert most(receiver for _, receiver, _ in rows) <= buffers.receive.tokens <= peers * batch * seq
    assert most(receiver for _, receiver, _ in rows.elements()) <= buffers.receive.assignments
    assert max(rows.values()) <= buffers.slots


@pytest.mark.parametrize(("pool", "experts_worth"), [(1, 4), (2, 4), (3, 6), (6, 12), (12, 12)])
def test_buffers_follow_the_pools_that_a_device_has_a_part_of(pool, experts_worth):
    sizes = {"batch": 1, "seq": 1000, "sequences_per_group": 1, "capacity": 5, "slots": 2, "repeats": 1}
    buffers = buffer_rows(**sizes, num_experts=12, peers=3, pool=pool)
    assert (buffers.send, buffers.per_peer, buffers.receive) == (60, 5 * experts_worth, (15 * experts_worth,) * 2)


@pytest.mark.parametrize(
    ("options", "factor", "picks", "kept"),
    [
        ({}, None, 8, 1),
        ({}, 0.5, 8, 0.5),
        ({"null_experts": 64}, 1.25, 8, 1),
        ({"router": "expert_choice"}, 2.0, 64, 2 / 8),
        ({"router": "threshold"}, None, 64, 1 / 8),
    ],
    ids=str,
)
def test_devices_per_token_are_those_of_routing_at_random(options, factor, picks, kept):
    layer = nnx.eval_shape(lambda: moe.MoE(4, 4, 64, 8, **options, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    chosen = (rng.permutation(layer.choices)[:picks][rng.random(picks) < kept] for _ in range(4000))
    want = np.mean([len({expert // 8 for expert in experts if expert < 64}) for experts in chosen])
    assert devices_per_token(layer, factor, batch=8, seq=512, peers=8) == pytest.approx(want, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("healthy_exchanges", "faulty_exchanges", "found"),
    [(4, 2, "of a second program"), (6, 4, "after the second program")],
)
def test_the_check_finds_a_fault_that_only_a_later_run_has(healthy_exchanges, faulty_exchanges, found, monkeypatch):
    """Which exchange fails is decided as it runs, so the first program is healthy at first."""
    done, healthy = collections.Counter(), traffic.ragged_all_to_all

    def is_faulty(device, _):
        done[int(device)] += 1
        return np.bool_(0 < done[int(device)] - healthy_exchanges <= faulty_exchanges)

    def failing(*arguments, **options):
        rows = healthy(*arguments, **options)
        device, flag = jax.lax.axis_index(EXPERT_AXIS), jax.ShapeDtypeStruct((), bool)
        return rows * ~jax.pure_callback(is_faulty, flag, device, jax.lax.stop_gradient(rows))

    monkeypatch.setattr(traffic, "ragged_all_to_all", failing)
    result = doctor.run_check(doctor.exchange_check("ragged", "float32", make_mesh(expert=2)))
    assert (result.passed, result.fault) == (False, "gives wrong results")
    assert all(found in fault for fault in result.detail.split(", "))


@pytest.mark.parametrize(
    ("options", "factor", "experts"),
    [({}, None, 1 / 4), ({"guest_experts": 1}, None, 1 / 1.125), ({}, 0.5, 1), ({}, 2.0, 1 / 2)],
    ids=str,
)
def test_how_full_even_routing_makes_the_experts_buffer(options, factor, experts):
    with jax.set_mesh(make_mesh(data=2, expert=4)):
        layer = nnx.eval_shape(lambda: moe.MoE(4, 4, 16, 2, **options, rngs=nnx.Rngs(0)))
        assert even_fill(layer, factor, batch=8, seq=64).experts == pytest.approx(experts)
