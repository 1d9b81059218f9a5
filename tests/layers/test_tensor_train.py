import functools

import jax
import numpy as np
import pytest
from flax import nnx

import moe
from moe.model import weights
from tests.helpers import make_mesh

X = np.random.default_rng(0).standard_normal((2, 8, 12), np.float32)


def make_layer(**options):
    experts = functools.partial(moe.TensorTrainExperts, **{"rank": 5} | options)
    layer, rng = moe.MoE(12, 20, 4, 2, 0.75, experts=experts, rngs=nnx.Rngs(0)), np.random.default_rng(1)
    gates = {name: x for name, x in weights.named(layer).items() if "rank_gates" in name}
    weights.assign(layer, {name: x * rng.uniform(-0.7, 1.5, x.shape).astype("f") for name, x in gates.items()})
    return layer


def full_matrices(train):
    (m, n, p, q), (a, b, c, d) = train.modes, (np.asarray(core[...]) for core in train.cores)
    x, y, z = (4 * np.maximum(gate[...], 0) for gate in train.rank_gates)
    b, c = b.reshape(*x.shape, n, -1), c.reshape(*y.shape, p, -1)
    return np.einsum("emx,ex,exny,ey,eypz,ez,ezq->emnpq", a, x, b, y, c, z, d).reshape(4, m * n, p * q)


def size(layer):
    return sum(x.size for x in jax.tree.leaves(nnx.state(layer.experts, nnx.Param)))


def test_the_layer_is_that_of_the_full_matrices_and_never_builds_them():
    layer, full = make_layer(), moe.MoE(12, 20, 4, 2, 0.75, rngs=nnx.Rngs(0))
    for name in ("up", "gate", "down"):
        getattr(full.experts, name).kernel[...] = full_matrices(getattr(layer.experts, name))
    np.testing.assert_allclose(layer(X)[0], full(X)[0], atol=1e-5)

    def program(layer):
        return str(jax.make_jaxpr(nnx.grad(lambda layer: layer(X)[0].sum()))(layer))

    assert [any(shape in program(x) for shape in ("12,20]", "20,12]")) for x in (layer, full)] == [False, True]


def test_the_penalty_is_the_size_and_joins_the_auxiliary_loss():
    experts = moe.TensorTrainExperts(12, 20, 4, rank=5, size_weight=2.0, rngs=nnx.Rngs(0))
    # Modes 3, 4, 5, 4 at ranks 3, 5, 4 for up and gate, and the mirror of that for down.
    assert experts.penalty() == pytest.approx(2 * (9 + 60 + 100 + 16 + 12) / 240)
    weighted, free = make_layer(size_weight=2.0), make_layer(size_weight=0)
    assert weighted(X)[1].aux_loss - free(X)[1].aux_loss == pytest.approx(float(weighted.experts.penalty()), rel=1e-5)


@pytest.mark.slow
def test_steering_meets_the_target_at_its_last_step_and_pruning_keeps_the_outputs():
    with jax.set_mesh(make_mesh(True, expert=2)):
        layer, sizes = make_layer(compression=4, steer_steps=[1, 3]), []
        step, start = nnx.jit(lambda layer: layer.experts.after_step()), layer.experts.pruned_size()
        for _ in range(3):
            step(layer)
            sizes.append(layer.experts.pruned_size())
        assert start == sizes[0] == sizes[1] > 720 >= sizes[2] > 500
        before = jax.device_get(layer(X)[0])
        layer.experts.prune()
        assert (size(layer), abs(before).max() > 0.01) == (sizes[2], True)
        np.testing.assert_allclose(layer(X)[0], before, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": 4}, "go together"),
        ({"compression": 4, "steer_steps": [5, 5]}, "The last of steer_steps"),
        ({"compression": 40, "steer_steps": [1, 2]}, "out of reach: ranks of 1 give 12.6"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(moe.UsageError, match=message):
        nnx.eval_shape(lambda: moe.TensorTrainExperts(12, 20, 4, **options, rngs=nnx.Rngs(0)))
