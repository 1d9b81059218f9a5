"""Values and gradients of the layer against single blocks of `transformers`."""

import functools

import jax
import numpy as np
from flax import nnx

import moe
from moe.model import weights
from tests.hf.families import randomised, torch, transformers

X, GRAD = np.random.default_rng(0).standard_normal((2, 3, 24, 16), np.float32)


def assert_same(layer, block, as_ours):
    """`as_ours(f)` lays `f` of each of the block's weights out as the layer's."""
    weights.assign(layer, {name: x.detach().numpy() for name, x in as_ours(lambda w: w).items()})
    x = torch.tensor(X, requires_grad=True)
    (want := block(x)).backward(torch.tensor(GRAD))
    y, pull_back, stats = jax.vjp(lambda layer, x: layer(x), layer, X, has_aux=True)
    layer_grad, x_grad = pull_back(GRAD)
    np.testing.assert_allclose(y, want.detach(), atol=1e-5)
    np.testing.assert_allclose(x_grad, x.grad, atol=1e-5)
    for name, grad in as_ours(lambda w: w.grad).items():
        np.testing.assert_allclose(weights.named(layer_grad)[name], grad, atol=1e-4, err_msg=name)
    return stats


def test_deepseek_v3():
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "n_routed_experts": 16, "num_experts_per_tok": 3}
    config = transformers.DeepseekV3Config(
        **sizes, n_group=4, topk_group=2, n_shared_experts=2, routed_scaling_factor=2.5
    )
    block = randomised(transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE(config))
    block.gate.e_score_correction_bias.uniform_(0, 0.3)
    options = {"score": "sigmoid", "expert_groups": 4, "top_groups": 2, "scale": 2.5, "bias_update_rate": 1e-3}
    router = functools.partial(moe.TopKRouter, **options)
    layer = moe.MoE(16, 8, 16, 3, None, router=router, shared_experts=2, rngs=nnx.Rngs(0))
    layer.router.selection_bias[...] = block.gate.e_score_correction_bias.numpy()

    def as_ours(f):
        gate, up = f(block.experts.gate_up_proj).mT.chunk(2, -1)
        stacked = {"gate": gate, "up": up, "down": f(block.experts.down_proj).mT}
        return {
            "router.kernel": f(block.gate.weight).T,
            **{f"experts.{name}.kernel": x for name, x in stacked.items()},
            **{f"shared.{name}.kernel": f(getattr(block.shared_experts, f"{name}_proj").weight).T for name in stacked},
        }

    assert_same(layer, block, as_ours)


def test_the_latent_experts_of_nemotron_3():
    sizes = {"hidden_size": 16, "moe_latent_size": 4, "moe_intermediate_size": 8, "n_routed_experts": 8}
    config = transformers.NemotronHConfig(**sizes, moe_shared_expert_intermediate_size=12, num_experts_per_tok=3)
    block = randomised(transformers.models.nemotron_h.modeling_nemotron_h.NemotronHMoE(config))
    block.gate.e_score_correction_bias.zero_()
    settings = {"d_latent": 4, "shared_experts": 1, "shared_d_hidden": 12, "activation": "relu2"}
    router = functools.partial(moe.TopKRouter, score="sigmoid")
    layer = moe.MoE(16, 8, 8, 3, None, router=router, **settings, rngs=nnx.Rngs(0))

    def as_ours(f):
        matrices = {
            "router": block.gate.weight,
            "latent.down": block.fc1_latent_proj.weight,
            "latent.up": block.fc2_latent_proj.weight,
            "experts.up": block.experts.up_proj,
            "experts.down": block.experts.down_proj,
            "shared.up": block.shared_experts.up_proj.weight,
            "shared.down": block.shared_experts.down_proj.weight,
        }
        return {f"{name}.kernel": f(matrix).mT for name, matrix in matrices.items()}

    assert_same(layer, block, as_ours)


def test_switch_with_capacity_binding():
    config = transformers.SwitchTransformersConfig(d_model=16, d_ff=8, num_experts=4, expert_capacity=5)
    block = randomised(transformers.SwitchTransformersSparseMLP(config))
    layer = moe.MoE(16, 8, 4, 1, 0.8, activation="relu", rngs=nnx.Rngs(0))

    def as_ours(f):
        return {
            "router.kernel": f(block.router.classifier.weight).T,
            "experts.up.kernel": torch.stack([f(expert.wi.weight).T for expert in block.experts.values()]),
            "experts.down.kernel": torch.stack([f(expert.wo.weight).T for expert in block.experts.values()]),
        }

    assert assert_same(layer, block, as_ours).drop_rate > 0.15
