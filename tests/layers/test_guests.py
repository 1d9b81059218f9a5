"""Guest experts move work, and change no result."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.layers.loans import DeviceLoad, lend, most_loans
from tests.helpers import exhaustive_if, make_mesh, slow_if
from tests.layers.cases import D_MODEL, make_layer
from tests.layers.test_mesh import all_to_expert_five, assert_same, blank_buffers_hold_nan, run
from tests.real_collective import real_primitive

jitted_lend = jax.jit(lend, static_argnums=(1, 2))


def test_loans_as_worked_by_hand():
    # The loads are 12, 3 and 0. The idlest gets an even 5, and the lender's second expert is then its fullest.
    home, loans = jax.device_get(jitted_lend(np.array([8, 4, 1, 2, 0, 0]), 3, 1))
    assert home.tolist() == [[3, 2], [1, 2], [0, 0]]
    assert [part[1:, 0].tolist() for part in loans] == [[1, 0], [2, 3], [2, 5], [1, 0]]
    assert loans.rows[0] == 0


@given(st.integers(0, 2**16), st.sampled_from([(2, 1), (8, 1), (4, 3)]), st.sampled_from([0.05, 1, 20]))
def test_each_assignment_has_one_place_and_the_busiest_device_gains_none(seed, shape, evenness):
    (devices, guests), rng = shape, np.random.default_rng(seed)
    counts = rng.multinomial(rng.integers(300), rng.dirichlet([evenness] * 16))
    home, loans = jax.device_get(jitted_lend(counts, devices, guests))
    places, load = [list(range(rows)) for rows in home.ravel()], home.sum(1) + loans.rows.sum(1)
    numbers = collections.defaultdict(list)
    for host, place in np.argwhere(loans.rows):
        expert, first, rows, number = (part[host, place] for part in loans)
        places[expert] += range(first, first + rows)
        numbers[expert * devices // 16].append(number)
        assert expert * devices // 16 != host
        assert load[host] <= -(-counts.sum() // devices)
    assert [sorted(own) for own in places] == [list(range(count)) for count in counts]
    assert all(sorted(own) == list(range(len(own))) for own in numbers.values())
    assert all(len(own) <= most_loans(devices, guests) for own in numbers.values())
    assert load.max() <= counts.reshape(devices, -1).sum(1).max()


@pytest.mark.parametrize(
    ("axis", "guests", "kept", "want"),
    [
        (1, 0, [[3, 1] + [2] * 14, [6, 2] + [1] * 14], (8 * (4 + 8) / 64, 8 * (4 + 8) / 54)),
        (2, 0, [[3, 1] + [2] * 14, [6, 2] + [1] * 14], (2 * (16 + 14) / 64, 2 * (16 + 14) / 54)),
        (2, 1, [[3, 1] + [2] * 14, [6, 2] + [1] * 14], (2 * (16 + 11) / 64, 1)),
        (2, 0, [[[2, 0]], [[0, 2]]], (1, 2)),  # Two microbatches, whose sum would look even.
        (1, 1, [[2] * 12], ()),
    ],
)
def test_the_load_by_hand(axis, guests, kept, want):
    load = DeviceLoad.of(np.full(np.shape(kept), 2), np.array(kept), axis, guests)
    assert tuple(load.figures().values()) == pytest.approx(want)


def test_the_devices_compute_the_rows_that_are_reported():
    rows = collections.Counter()

    class Counting(moe.Experts):
        def __call__(self, inputs, group_sizes):
            device = jax.lax.axis_index("expert")
            jax.debug.callback(lambda device, count: rows.update({int(device): int(count)}), device, group_sizes.sum())
            return inputs

    x = np.random.default_rng(0).normal(0.5, size=(4, 50, D_MODEL)).astype(np.float32)
    with jax.set_mesh(make_mesh(expert=4)):
        stats = jax.device_get(make_layer(experts=Counting, capacity_factor=None, guest_experts=1)(x)[1])
        jax.effects_barrier()
    plain, lending = (DeviceLoad.of(stats.requested, stats.kept, 4, guests).figures() for guests in (0, 1))
    assert rows.total() == stats.kept.sum() == 400
    assert plain["device_imbalance"] > 1.3
    assert lending["device_imbalance"] == max(rows.values()) / 100 < 1.05


class Normalized(nnx.Module):
    """Reads every expert's weights for every row, and has whole numbers and a matrix that all share."""

    def __init__(self, d_model, d_hidden, num_experts, *, rngs):
        self.kernel = nnx.Param(rngs.normal((num_experts, d_model, d_model)))
        self.gain = nnx.Variable(jnp.arange(num_experts) + 1)
        self.shared = nnx.Param(rngs.normal((d_model, d_model)))

    def __call__(self, rows, group_sizes):
        owner = jnp.searchsorted(group_sizes.cumsum(), jnp.arange(len(rows)), side="right")
        kernel = self.kernel * (self.gain[...] / jnp.linalg.norm(self.kernel[...], axis=(1, 2)))[:, None, None]
        return jnp.einsum("me,md,edn->mn", jax.nn.one_hot(owner, len(kernel)), rows @ self.shared, kernel)


@pytest.mark.parametrize(
    ("settings", "axes"),
    [
        # Four hosts share one expert, which is too few for one round.
        slow_if(False, {"router": all_to_expert_five, "transport": "padded", "use_bias": True}, {"expert": 8}),
        slow_if(True, {"experts": Normalized, "guest_experts": 99}, {"fsdp": 2, "expert": 2}),
        exhaustive_if(True, {"implementation": "triton_interpret", "transport": "rounds"}, {"expert": 2, "tensor": 2}),
    ],
    ids=["overflow", "a user's experts", "triton"],
)
def test_values_and_gradients_are_the_plain_layers_whatever_a_blank_buffer_holds(settings, axes, monkeypatch):
    settings = {"capacity_factor": None, "guest_experts": 1} | settings
    want = run(settings)
    if settings.get("transport") != "padded":
        blank_buffers_hold_nan(monkeypatch)
    with jax.set_mesh(make_mesh(**axes)):
        got = run(settings)
    jax.clear_caches()
    assert_same(got, want)


@pytest.mark.slow
def test_an_expert_with_three_hosts_through_the_real_collective():
    settings = {"router": all_to_expert_five, "capacity_factor": 2.0, "guest_experts": 1}
    want = run(settings)
    with real_primitive(), jax.set_mesh(make_mesh(data=2, expert=4)):
        assert_same(run(settings), want)


@pytest.mark.slow
def test_generation_on_a_mesh_is_that_of_one_device():
    def generated(guests):
        layer = functools.partial(moe.MoE, d_hidden=8, num_experts=4, top_k=2, guest_experts=guests)
        model = moe.Transformer(32, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))
        return moe.generate(model, [[1, 2, 3], [4, 5]], max_new_tokens=4, temperature=0)

    want = generated(0)
    with jax.set_mesh(make_mesh(expert=2)):
        assert generated(1) == want


@pytest.mark.parametrize("guests", [-1, 1.5, True])
def test_a_wrong_number_of_guests_is_named(guests):
    with pytest.raises(moe.UsageError, match="guest_experts"):
        make_layer(guest_experts=guests)
