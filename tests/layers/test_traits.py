"""What subclasses of `Experts` keep, lose and declare."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import moe
from moe.hf.matching import describe
from moe.layers.experts.networks import is_fused, traits_of
from tests.helpers import make_mesh
from tests.layers.cases import make_inputs, make_layer
from tests.my_parts import LinearExperts

X = make_inputs()[0]


class Empty(moe.Experts):
    pass


class Doubling:
    def __call__(self, rows, group_sizes):
        return 2 * super().__call__(rows, group_sizes)


class Doubled(Doubling, moe.Experts):
    pass


class DeclaredDoubled(Doubled):
    traits = moe.ExpertTraits(splits=True, lora=True)


class Squared(DeclaredDoubled):
    def __call__(self, rows, group_sizes):
        return super().__call__(rows, group_sizes) ** 2


class WithOwnActivation(moe.Experts):
    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.activation = nnx.static(lambda up, gate: jax.nn.softmax(gate) * up)


class WithOwnSteps(moe.Experts):
    def _apply(self, *arguments):
        return 2 * super()._apply(*arguments)


class WithOwnWeights(moe.Experts):
    __init__, __call__ = LinearExperts.__init__, LinearExperts.__call__


class WithCount(moe.Experts):
    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.count = nnx.Variable(np.zeros(sizes[2]))


def make_model(experts):
    layer = functools.partial(moe.MoE, d_hidden=4, num_experts=2, top_k=1, experts=experts)
    return nnx.eval_shape(lambda: moe.Transformer(8, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0)))


def test_an_empty_subclass_keeps_all_four():
    layer = make_layer(experts=Empty)
    assert traits_of(layer.experts) == moe.ExpertTraits(fused=True, splits=True, lora=True, export=True)
    assert is_fused(layer.experts, "float32", "cpu")
    assert moe.add_lora(layer, 2, rngs=nnx.Rngs(0)).experts.up.adapter is not None
    assert describe(make_model(Empty)) == describe(make_model(None))


@pytest.mark.parametrize("experts", [Doubled, Squared, WithOwnActivation, WithOwnSteps])
def test_a_new_call_or_part_inherits_nothing(experts):
    layer = make_layer(experts=experts)
    assert traits_of(layer.experts) == moe.ExpertTraits()
    with pytest.raises(moe.UsageError, match=rf"{experts.__name__} takes no adapters.*ExpertTraits\(lora=True\)"):
        moe.add_lora(layer, 2, rngs=nnx.Rngs(0))
    with pytest.raises(moe.UsageError, match=f"No family has .* the experts {experts.__name__}"):
        describe(make_model(experts))


@pytest.mark.slow
@pytest.mark.parametrize(("experts", "local_units"), [(Empty, 5), (Doubled, 10), (DeclaredDoubled, 5)])
def test_own_calls_run_and_split_only_if_declared(experts, local_units, monkeypatch):
    want = make_layer()(X)[0] * (1 if experts is Empty else 2)
    np.testing.assert_allclose(make_layer(experts=experts)(X)[0], want, atol=1e-5)
    jax.clear_caches()
    seen, mix = set(), moe.ops.fused.mix
    monkeypatch.setattr(moe.ops.fused, "mix", lambda network, *rest: seen.add(network.d_hidden) or mix(network, *rest))
    with jax.set_mesh(make_mesh(expert=2, tensor=2)):
        layer = make_layer(experts=experts)
        np.testing.assert_allclose(layer(X)[0], want, atol=1e-5)
    assert seen == {local_units}  # So the rows that arrive over the mesh take the fused operation too.


def test_subclasses_that_change_the_network_compute_their_own():
    np.testing.assert_allclose(make_layer(experts=WithOwnSteps)(X)[0], 2 * make_layer()(X)[0], atol=1e-5)
    np.testing.assert_array_equal(make_layer(experts=WithOwnWeights)(X)[0], make_layer(experts=LinearExperts)(X)[0])


def test_an_array_that_no_family_has_is_not_exported_in_silence():
    with pytest.raises(moe.UsageError, match=r"No family has a place for WithCount\.count"):
        describe(make_model(WithCount))


def test_other_modules_cannot_declare_traits():
    class Bold(LinearExperts):
        traits = moe.ExpertTraits(splits=True)

    with pytest.raises(moe.UsageError, match=r"Bold declares traits, which only a subclass of moe\.Experts"):
        make_layer(experts=Bold)
