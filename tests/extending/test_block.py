"""A user's block, and the public parts that it is made of."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe
from tests.extending import mine
from tests.helpers import TRITON, exhaustive_if, make_mesh, slow_if
from tests.training.small import train_small

TOKENS = np.random.default_rng(0).integers(0, 32, (4, 8))
X = np.random.default_rng(0).normal(size=(4, 6, 8)).astype("f")


class Guided(moe.TopKRouter):
    def __call__(self, x, context):
        return super().__call__(x + jnp.tile(context.router_input, 2), context)


class Relay(nnx.Module):
    """Hands on the first block's values and each router's logits, beside the stream."""

    def __init__(self, *, share=0.5, attention, feed_forward, norm, d_model, depth, num_layers, rngs):
        self.norm, self.mixer, self.layer = norm(), attention(), feed_forward()
        self.dense = moe.MLP(d_model, 4, use_bias=True, rngs=rngs)
        self.share, self.is_first, self.is_last = share, depth == 0, depth == num_layers - 1

    def __call__(self, carry, context):
        x, first, logits = (carry, None, jnp.zeros((*carry.shape[:2], 4))) if self.is_first else carry
        values = self.mixer.value(self.norm(x))
        first = values if self.is_first else first
        x += context.mix(self.mixer, self.norm(x), values=values + self.share * (first - values))
        y = context.feed_forward(self.layer, x, router_input=logits) + self.dense(x)
        logits = context.route(self.layer, x, router_input=logits).logits
        return x + y if self.is_last else (x + y, first, logits)

    def empty_cache(self, batch, length, dtype):
        return [self.mixer.empty_cache(batch, length, dtype)]

    extend = moe.Block.extend


def relay(num_layers=2, block=Relay, noise=0.0, **settings):
    layer = functools.partial(mine.LAYER, router=functools.partial(Guided, noise=noise))
    return moe.Transformer(32, 8, num_layers, 2, moe=layer, block=block, **settings, rngs=nnx.Rngs(0))


def loss_and_gradient(model):
    def loss(model):
        losses, stats = model.token_losses(TOKENS, TOKENS[:, ::-1], segment_ids=TOKENS > 20)
        return losses.mean() + stats.aux_loss, stats

    return jax.tree.leaves(jax.device_get(nnx.jit(nnx.value_and_grad(loss, has_aux=True))(model)))


@jax.jit
def by_plain_loop(model):
    """`Relay`'s hidden states and routing, with attention written out."""
    x, first, logits, experts = model.embedded(TOKENS), None, jnp.zeros((4, 8, 4)), []
    for block in model.blocks:
        mixer, normed = block.mixer, block.norm(x)
        query, key, values = (
            (normed @ f.kernel[...]).reshape(4, 8, 2, 4) for f in (mixer.query, mixer.key, mixer.value)
        )
        first = values if first is None else first
        query, key = (mixer.rotary(heads, None, 8) for heads in (query, key))
        heads = jax.nn.dot_product_attention(query, key, (values + first) / 2, is_causal=True)
        x += heads.reshape(x.shape) @ mixer.out.kernel[...]
        routing = block.layer.route(x, router_input=logits)
        x += block.layer(x, router_input=logits)[0] + block.dense(x)
        logits, experts = routing.logits, [*experts, routing.experts]
    return x, experts


def test_a_block_hands_on_any_tree_and_its_routing_is_recorded_and_replayed():
    model = relay()
    (want, experts), routing = by_plain_loop(model), model.route(TOKENS)
    np.testing.assert_allclose(model.hidden_states(TOKENS)[0], want, atol=1e-5)
    chex.assert_trees_all_equal([own.experts for own in routing], experts)
    forced = routing[1].replace(experts=np.broadcast_to(np.array([3, 0]), (4, 8, 2)))
    stats = model.hidden_states(TOKENS, routing=[None, forced])[1]
    assert stats.kept.tolist() == [np.bincount(experts[0].ravel(), minlength=4).tolist(), [32, 0, 0, 32]]


@pytest.mark.parametrize("remat", [slow_if(True, "selective"), exhaustive_if(True, True)])
def test_remat_a_loop_and_a_mesh_change_no_result_of_a_block(remat):
    want = loss_and_gradient(relay(4, noise=1.0))
    with jax.set_mesh(make_mesh(fsdp=2, expert=2, tensor=2)):
        got = loss_and_gradient(relay(4, noise=1.0, remat=remat, scan_blocks=True, sequence_parallel=True))
    chex.assert_trees_all_close(got, want, atol=2e-5)


def test_a_block_generates_alike_with_the_cache_and_without():
    class Overridden(Relay):
        def __call__(self, carry, context):
            return super().__call__(carry, context)

    models = relay(), relay(block=Overridden)
    assert [model.empty_cache(1, 8) is None for model in models] == [False, True]
    cached, uncached = (moe.generate(model, [[1, 2, 3, 4], [5]], max_new_tokens=6) for model in models)
    assert cached == uncached


def test_adapters_find_a_blocks_attention_under_any_name():
    tuned = nnx.eval_shape(lambda: moe.add_lora(relay(1), 2, targets=["attention"], rngs=nnx.Rngs(1)))
    assert set(nnx.state(tuned.blocks[0], nnx.LoRAParam)) == {"mixer"}


def test_the_flops_of_a_blocks_own_parts_count():
    class WithMore(moe.Block):
        def __init__(self, *, d_model, rngs, **parts):
            super().__init__(**parts)
            self.more = moe.MLP(d_model, 5, rngs=rngs)

        def __call__(self, x, context):
            return self.more(super().__call__(x, context))

    plain, more = (moe.Transformer(32, 8, 2, 2, block=block, rngs=nnx.Rngs(0)) for block in (None, WithMore))
    assert more.flops_per_token(8) - plain.flops_per_token(8) == 6 * 2 * (3 * 8 * 5)


def test_each_layer_is_told_its_index_and_one_that_blocks_share_gets_its_own_stats():
    indices = []

    def make(d_model, rngs, layer):
        indices.append(layer)
        return mine.LAYER(d_model, router=functools.partial(moe.TopKRouter, bias_update_rate=1), rngs=rngs)

    model = moe.Transformer(32, 8, 5, 2, moe=make, dense_layers=[1], rngs=nnx.Rngs(0))
    assert indices == [0, 1, 2, 3]
    model.blocks = nnx.List(model.blocks[index] for index in (0, 0, 2))
    stats = model(TOKENS)[1]
    model.update_balance(stats)
    for layer, load in zip(model.moe_layers, (stats.requested[:2].sum(0), stats.requested[2]), strict=True):
        assert layer.router.selection_bias[...].tolist() == np.sign(load.mean() - load).tolist()


@pytest.mark.parametrize("explicit", [exhaustive_if(True, False), True])
def test_each_public_part_is_right_by_itself_on_a_mesh(explicit):
    def results(**layout):
        norm = moe.RMSNorm(8, implementation=TRITON, **layout, rngs=nnx.Rngs(0))
        attention = moe.Attention(8, 2, use_bias=True, qk_norm="across_heads", **layout, rngs=nnx.Rngs(1))
        network = moe.MLP(8, 4, use_bias=True, **layout, rngs=nnx.Rngs(2))

        def loss(parts):
            norm, attention, network = jax.tree.map(lambda x: x + 0.1, parts)
            x, normed = norm.add_and_normalize(attention(X), attention(X, X[..., 0] > -1))
            return ((x + network(normed)) ** 2).mean() + network(X[0, :3]).sum()

        return jax.tree.leaves(jax.device_get(jax.jit(jax.value_and_grad(loss))((norm, attention, network))))

    want = results()
    with jax.set_mesh(make_mesh(explicit, fsdp=2, tensor=2)):
        chex.assert_trees_all_close(results(sequence_parallel=explicit), want, atol=1e-4)


def test_a_subclass_of_the_norm_is_heard_where_a_kernel_would_replace_it():
    class Doubled(moe.RMSNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    _, normed = Doubled(8, implementation=TRITON, rngs=nnx.Rngs(0)).add_and_normalize(X, X)
    np.testing.assert_allclose(normed, 2 * X / np.sqrt((X**2).mean(-1, keepdims=True)), atol=1e-4)


def of_subclasses(**bodies):
    """A model whose parts are all subclasses. Each has the methods that are given under its parent's name."""
    names = "Transformer", "Block", "Attention", "MLP", "RMSNorm", "MoE", "TopKRouter"
    own = {name: type(f"My{name}", (getattr(moe, name),), bodies.get(name, {})) for name in names}

    def block(attention, feed_forward, depth, rngs):
        norm, dense = (functools.partial(own[name], 8, rngs=rngs) for name in ("RMSNorm", "MLP"))
        return own["Block"](attention=attention, feed_forward=feed_forward if depth else lambda: dense(32), norm=norm)

    layer = functools.partial(own["MoE"], d_hidden=8, num_experts=4, top_k=2, router=own["TopKRouter"])
    settings = {"moe": layer, "moe_every": 2, "qk_norm": "per_head", "block": block, "mixer": own["Attention"]}
    return own["Transformer"](32, 8, 2, 2, **settings, rngs=nnx.Rngs(0))


def test_subclasses_that_change_nothing_keep_the_cache_and_are_exported(tmp_path):
    model = of_subclasses()
    model.eval()
    assert model.empty_cache(1, 8) is not None
    moe.hf.save(model, tmp_path / "out")
    np.testing.assert_allclose(moe.hf.load(tmp_path / "out")(TOKENS)[0], model(TOKENS)[0], atol=1e-5)


def test_an_export_that_would_compute_something_else_is_refused(tmp_path):
    changes = [(name, "__call__") for name in ("Block", "Attention", "MLP", "RMSNorm", "MoE")]
    for name, method in [*changes, ("Transformer", "embedded"), ("RMSNorm", "add_and_normalize")]:
        with pytest.raises(moe.UsageError, match=f"what My{name} does"):
            moe.hf.save(of_subclasses(**{name: {method: lambda *_: None}}), tmp_path / "out")
    for part, attribute, value, cause in [
        (lambda block: block, "residual_scale", 0.5, "differ in residual_scale"),
        (lambda block: block.attention_norm, "epsilon", 0.1, "differ in norm_epsilon"),
        (lambda block: block.attention.key_norm, "epsilon", 0.1, "differ in norm_epsilon"),
        (lambda block: block, "gain", nnx.Param(jnp.ones(8)), r"place for MyBlock\.gain"),
        (lambda block: block.attention, "out", nnx.Linear(8, 8, rngs=nnx.Rngs(0)), "what Linear does"),
    ]:
        model = of_subclasses()
        setattr(part(model.blocks[1]), attribute, nnx.data(value) if attribute == "gain" else value)
        with pytest.raises(moe.UsageError, match=cause):
            moe.hf.save(model, tmp_path / "out")


def test_an_export_warns_of_a_rule_that_may_act_when_dropless(tmp_path):
    layer = functools.partial(mine.LAYER, drop=lambda routing, context: routing)
    with pytest.warns(match="export has no drop rule"):
        moe.hf.save(moe.Transformer(32, 8, 1, 2, moe=layer, rngs=nnx.Rngs(0)), tmp_path / "out")


def calling(function, **members):
    return type("Mine", (moe.Block,), {"__call__": function, **members})


def twice(self, x, context):
    return context.feed_forward(self.feed_forward, context.feed_forward(self.feed_forward, x))


def changing(self, x, context):
    self.attention_norm.scale[...] += 1
    return x


@pytest.mark.parametrize(
    ("block", "settings", "message"),
    [
        (calling(lambda self, x: x), {}, r"called as block\(x, context\), and Mine cannot be"),
        (calling(lambda self, x, _: self.feed_forward(x)[0]), {}, r"Mine has 1 MoE layer, and gave 0 to context"),
        (calling(twice), {}, "calls an MoE layer twice"),
        (calling(changing), {}, "block changed its own state"),
        (calling(lambda self, x, _: (x, x)), {"moe": None}, r"last block must return an array of shape \[4, 8, 8\]"),
        (calling(lambda self, x, _: [x]), {"moe": None, "scan_blocks": True}, r"float32\[4, 8, 8\] into \[float32"),
        (Relay, {"residual_scale": 0.5}, "Relay is not built with residual_scale"),
        (lambda norm: calling(twice)(attention=norm, feed_forward=norm, norm=norm), {}, "no block made an MoE layer"),
        ("Relay", {}, "block must be a class"),
    ],
)
def test_a_blocks_mistakes_are_named(block, settings, message):
    def logits():
        return moe.Transformer(32, 8, 2, 2, block=block, **{"moe": mine.LAYER} | settings, rngs=nnx.Rngs(0))(TOKENS)

    with pytest.raises(moe.UsageError, match=message):
        jax.eval_shape(logits)


def test_a_block_that_goes_around_the_cache_is_refused():
    block = calling(lambda self, x, _: self.attention(x), extend=moe.Block.extend)
    with pytest.raises(moe.UsageError, match=r"Mine must call context\.mix once for each cache"):
        moe.generate(moe.Transformer(32, 8, 1, 2, block=block, rngs=nnx.Rngs(0)), [[1]])


class Peeking(moe.Block):
    def __call__(self, x, context):
        return super().__call__(x + jnp.roll(x, -1, 1), context)


@pytest.mark.exhaustive
def test_a_block_that_peeks_is_found(tmp_path):
    summary = train_small(tmp_path, f"model.block={__name__}:Peeking", "model.moe=null", "train.steps=1").summary
    assert summary["leak"] == "moe.check_causality found a leak in Peeking"
