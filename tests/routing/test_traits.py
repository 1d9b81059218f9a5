"""What routers and drop rules keep, lose and declare."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from tests.helpers import make_mesh

X = np.float32(np.random.default_rng(0).normal(size=(4, 16, 4)))
TOKENS = np.random.default_rng(1).integers(0, 16, (2, 8))


class Same(moe.TopKRouter):
    pass


class Counting(moe.TopKRouter):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.step = nnx.Variable(jnp.int32(0))

    def update_balance(self, stats):
        self.step[...] += 1


class Repeating(moe.TopKRouter):
    def __call__(self, x, context):
        routing = super().__call__(x, context)
        return routing.replace(experts=jnp.zeros_like(routing.experts))


class Declaring(moe.TopKRouter):
    traits = moe.TopKRouter.traits


class Diamond(Declaring, Repeating):
    pass


class Inside(moe.TopKRouter):
    def _logits(self, x, context):
        return super()._logits(x[:, ::-1], context)


class Sharper(moe.TopKRouter):
    traits = moe.RouterTraits(prune=True)

    def __call__(self, x, context):
        return super().__call__(2 * x, context)


class Greedy(moe.ExpertChoiceRouter):
    def __call__(self, x, context):
        routing = super().__call__(x, context)
        return routing.replace(kept=jnp.ones_like(routing.kept))


def make_layer(**settings):
    return moe.MoE(4, 4, 4, 2, **settings, rngs=nnx.Rngs(0))


def make_model(**settings):
    layer = functools.partial(moe.MoE, d_hidden=4, num_experts=4, top_k=2, **settings)
    return moe.Transformer(16, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0))


def test_a_subclass_that_changes_nothing_runs_the_same_program_and_exports_the_same(tmp_path):
    def program(router):
        with jax.set_mesh(make_mesh(expert=4)):
            return jax.jit(lambda layer: layer(X)).lower(make_layer(router=router, capacity_factor=None)).as_text()

    assert program(Same) == program("top_k")
    for router in (Same, moe.TopKRouter):
        moe.hf.save(make_model(router=router), tmp_path / router.__name__)
    ours, theirs = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in tmp_path.iterdir())
    assert ours == theirs


@pytest.mark.parametrize("router", [Same, Counting, Sharper])
def test_pruning_goes_by_the_trait(router):
    model = make_model(router=router)
    pruned = moe.prune_experts(model, [[3, 1]]).moe_layers[0].router
    np.testing.assert_array_equal(pruned.kernel[...], model.moe_layers[0].router.kernel[...][:, [3, 1]])


@pytest.mark.parametrize("router", [Repeating, Diamond, Inside])
def test_a_subclass_that_replaces_any_method_inherits_no_promise(router, tmp_path):
    model = make_model(router=router)
    with pytest.raises(moe.UsageError, match=r"RouterTraits\(prune=True\)"):
        moe.prune_experts(model, [[0, 1]])
    with pytest.raises(moe.UsageError, match=router.__name__):
        moe.hf.save(model, tmp_path / "out")


def test_a_subclass_that_repeats_an_expert_loses_no_row_on_a_mesh():
    layer = make_layer(router=Repeating, capacity_factor=None)
    want = layer.experts(X.reshape(-1, 4), np.array([64, 0, 0, 0])).reshape(X.shape)
    with jax.set_mesh(make_mesh(expert=4)):
        np.testing.assert_allclose(make_layer(router=Repeating, capacity_factor=None)(X)[0], want, atol=1e-5)


def test_the_capacity_holds_against_a_subclass_of_expert_choice():
    routing = make_layer(router=Greedy, capacity_factor=0.5).route(X)
    np.testing.assert_array_equal(routing.kept.all(-1), np.tile(np.arange(16) < 4, (4, 1)))
    assert routing.kept.sum() == 4 * 4 * 4


def test_a_decorator_does_not_take_over_the_promises_of_the_rule_that_it_wraps():
    @functools.wraps(moe.drop_rule("position"))
    def keep_all(routing, context):
        return routing

    np.testing.assert_array_equal(make_layer(drop=keep_all).route(X).kept, make_layer().route(X).kept)
    assert not make_layer().route(X).kept.all()


@pytest.mark.parametrize("name", ["position", pytest.param("paced", marks=pytest.mark.slow)])
def test_a_rule_that_calls_a_built_in_one_generates_with_a_capacity(name):
    def strong_only(routing, context):
        return moe.drop_rule(name)(routing.replace(kept=routing.kept & (routing.weights > floor)), context)

    floor = 0.3 if name == "position" else 0.0  # `paced` goes by the requests that the router made.
    strong_only.traits = moe.RuleTraits(generates=True)
    model = make_model(drop=strong_only)
    model.moe_layers[0].experts.down.kernel[...] *= 30
    (new,) = moe.generate(model, [[1, 2]], max_new_tokens=14, temperature=0, capacity_factor=0.5, group_length=16)
    model.set_capacity(0.5)
    logits, stats = model(np.array([[1, 2, *new]]))
    assert logits[0, 1:-1].argmax(-1).tolist() == new
    assert stats.drop_rate >= 0.5


def test_a_false_promise_to_generate_is_found_out():
    def highest(routing, context):
        return moe.keep_highest(routing, routing.weights, context)

    highest.traits = moe.drop_rule("position").traits
    with pytest.raises(moe.UsageError, match="drop=highest declares generates=True, but"):
        moe.generate(make_model(drop=highest), [[1]], capacity_factor=1.0, group_length=8)


def test_mistakes_in_a_declaration_are_named():
    def rule(routing, context):
        return routing

    def router(x, context):
        raise AssertionError

    rule.traits, router.traits = moe.RouterTraits(), moe.RouterTraits(export=True)
    with pytest.raises(moe.UsageError, match=r"rule declares moe.RouterTraits, where it needs moe.RuleTraits"):
        make_layer(drop=rule)
    with pytest.raises(moe.UsageError, match=r"router declares export, which needs a subclass of moe.TopKRouter"):
        make_layer(router=router)
    with pytest.raises(moe.UsageError, match="leaks"):
        dataclasses.replace(rule.traits, leaks=False)
    with pytest.raises(moe.UsageError, match="positon"):
        moe.drop_rule("positon")
