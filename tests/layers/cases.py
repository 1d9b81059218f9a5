"""One list of layer settings, run against the plain loop and on every mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import moe
from moe.routing.routers import ROUTERS

D_MODEL, D_HIDDEN, EXPERTS = 6, 10, 8
DEEPSEEK = {"score": "sigmoid", "expert_groups": 4, "top_groups": 2, "bias_update_rate": 0.01, "scale": 2.5}

CASES = {
    "default": {},
    "dropless": {"capacity_factor": None},
    "top-1": {"top_k": 1},
    "top-3, tight": {"top_k": 3, "capacity_factor": 0.4},
    "triton kernels": {"implementation": "triton_interpret"},
    "tiled kernels, biases": {"implementation": "tiled", "use_bias": True},
    "xla ragged dot": {"implementation": "xla"},
    "softmax after top-k": {"options": {"score": "softmax_after_top_k", "use_bias": True}},
    "sigmoid, unnormalised": {"options": {"score": "sigmoid", "normalize": False}},
    "deepseek": {"options": DEEPSEEK, "shared_experts": 1, "balance_scope": "sequence"},
    "noise and jitter": {"options": {"noise": 0.5, "jitter": 0.3}},
    "sinkhorn": {"router": "sinkhorn", "sequences_per_group": 2},
    "hash": {"router": "hash"},
    "expert choice": {"router": "expert_choice", "capacity_factor": 0.5, "options": {"scale": 2.0}},
    "expert choice, whole batch": {"router": "expert_choice", "sequences_per_group": "batch"},
    "first_choice": {"drop": "first_choice", "renormalize_kept": True},
    "priority": {"drop": "priority", "sequences_per_group": "batch"},
    "random": {"drop": "random", "sequences_per_group": 2},
    "reroute": {"drop": "reroute", "top_k": 3},
    "reroute within expert groups": {"drop": "reroute", "options": DEEPSEEK},
    "geglu with biases": {"activation": "geglu", "use_bias": True, "shared_experts": 2},
    "gelu, groups of 4": {"activation": "gelu", "sequences_per_group": 4},
    "relu, renormalised": {"activation": "relu2", "renormalize_kept": True, "top_k": 3},
    "paced": {"drop": "paced", "sequences_per_group": "batch", "capacity_factor": 0.75},
    "paced, pools, real tokens": {
        "drop": "paced",
        "capacity_pool": 2,
        "count_padding": False,
        "sequences_per_group": 2,
    },
    "pools of 4, priority": {"drop": "priority", "capacity_pool": 4, "capacity_factor": 0.5},
    "reroute, pools, null": {
        "drop": "reroute",
        "capacity_pool": 2,
        "null_experts": 2,
        "top_k": 3,
        "capacity_factor": 0.5,
    },
    "null, dropless": {"null_experts": 8, "renormalize_kept": True, "capacity_factor": None},
    "quantile balancing, null": {"options": {"score": "sigmoid", "quantile_balancing": True}, "null_experts": 3},
    "threshold": {"router": "threshold", "drop": "paced", "sequences_per_group": 2},
    "expert choice, pools, real tokens": {"router": "expert_choice", "capacity_pool": 2, "count_padding": False},
    "latent": {"d_latent": 4, "shared_experts": 1, "drop": "paced", "capacity_pool": 2},
    "latent, normed": {"d_latent": 4, "latent_norm": True, "use_bias": True, "capacity_factor": 0.5},
}
CASES = {name: {"num_experts": EXPERTS, "top_k": 2, "capacity_factor": 1.0} | case for name, case in CASES.items()}


def make_layer(options=None, router="top_k", **settings):
    """Biases get random values, or a zero would hide a mistake in them. No token likes the last expert."""
    router = functools.partial(ROUTERS[router], **options or {}) if isinstance(router, str) else router
    settings = {"num_experts": EXPERTS, "top_k": 2} | settings
    layer = moe.MoE(D_MODEL, D_HIDDEN, router=router, **settings, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(1)
    for path, variable in nnx.iter_graph(layer):
        if isinstance(variable, nnx.Variable) and "bias" in path[-1]:
            variable.set_value(variable[...] + 0.2 * rng.normal(size=variable.shape).astype(np.float32))
    if hasattr(layer.router, "kernel"):
        kernel = np.array(layer.router.kernel[...])
        kernel[0, EXPERTS - 1] = -4
        layer.router.kernel.set_value(jnp.asarray(kernel))
    return layer


def make_inputs(batch=4, seq=6):
    """Padding on the left, in the middle, on the right and over a whole sequence."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(batch, seq, D_MODEL)).astype(np.float32) + rng.normal(size=D_MODEL).astype(np.float32)
    x[..., 0] = 2
    mask = np.ones((batch, seq), bool)
    mask[0, :2] = mask[1, 3] = mask[1, -1] = mask[2] = False
    return x, mask, rng.integers(0, 4, (batch, seq)).astype(np.int32)


def cotangent(shape):
    return np.random.default_rng(3).normal(size=shape).astype(np.float32)


KEY = jax.random.key(7)


def run_layer(layer, x, mask, token_ids):
    """Output, stats and routing, then the gradients for the parameters and the input."""
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def loss(params, x, rest):
        layer = nnx.merge(graph, params, rest)
        y, stats = layer(x, mask, token_ids=token_ids, key=KEY)
        routing = layer.route(x, mask, token_ids=token_ids, key=KEY)
        return (y * cotangent(y.shape)).sum() + stats.balance_loss + 0.1 * stats.z_loss, (y, stats, routing)

    (params_grad, x_grad), outputs = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x, rest)
    return jax.device_get((*outputs, (nnx.to_pure_dict(params_grad), x_grad)))
