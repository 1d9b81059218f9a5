"""Checks of a config's data, kernels and routing, made before its first step."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.sharding import Mesh

from moe.causality import check_causality
from moe.data import sampler
from moe.data.corpus import Corpus
from moe.diagnostics import doctor
from moe.errors import RunError, UsageError
from moe.files import writable_path
from moe.layers.experts import Experts, traits_of
from moe.model.transformer import Transformer
from moe.ops import fused
from moe.routing.drop import DROP_RULES
from moe.routing.routers import ROUTERS
from moe.training.build import imported_parts, layer_factory
from moe.training.config import Config, LoRAConfig, MoEConfig
from moe.training.kernels import chosen_kernels
from moe.training.optimizer import check_optimizer


def check_plan(config: Config) -> None:
    """Keys that contradict each other."""
    writable_path("run_dir", config.run_dir or "")
    check_optimizer(config)
    if config.model.lora.rank and not config.init_from:
        raise UsageError("model.lora.rank freezes the weights, so it needs init_from to say which.")
    if not config.model.lora.rank and config.model.lora != LoRAConfig():
        raise UsageError("model.lora has settings, and no model.lora.rank to switch it on.")
    if (window := config.train.profile_steps) and not window[0] <= window[1] <= config.train.steps:
        raise UsageError(f"train.profile_steps must be [first, last] within train.steps, got {list(window)}.")


def late_steering(config: Config) -> str | None:
    moe = config.model.moe
    steps = moe.experts_options.get("steer_steps") if moe and moe.experts == "tensor_train" else None
    if steps and steps[1] > config.train.steps:
        return f"steer_steps ends at {steps[1]}, after train.steps={config.train.steps}, so compression may be missed."
    return None


def unsplit_experts(config: Config, model: Transformer) -> str | None:
    if config.mesh.tensor == 1 or not model.moe_layers or traits_of(model.moe_layers[0].experts).splits:
        return None
    name = type(model.moe_layers[0].experts).__name__
    return f"{name} does not declare that it splits, so each device of mesh.tensor={config.mesh.tensor} runs all of it."


def check_data(corpus: Corpus, config: Config) -> None:
    seq_len, vocab_size = config.train.seq_len, config.model.vocab_size or 0
    if corpus.vocab_size > vocab_size:
        raise UsageError(
            f"The data has token ids up to {corpus.vocab_size - 1:,}, beyond the model's vocabulary of {vocab_size:,}. "
            "Raise model.vocab_size, or for token files name their data.tokenizer."
        )
    for part, tokens, windows, fix in (
        ("training", corpus.train, config.train.batch_size, "lower train.batch_size or train.seq_len"),
        ("held-out", corpus.held_out, 1, "raise data.val_fraction or lower train.seq_len"),
    ):
        if sampler.count_windows(tokens, seq_len) < windows:
            raise UsageError(
                f"Too little data: data.path gives {len(tokens):,} {part} tokens, and "
                f"{windows * seq_len + 1:,} are needed. Add text, or {fix}."
            )


def kernel_checks(config: Config, model: Transformer, mesh: Mesh) -> list[doctor.Check]:
    """The kernels that this config uses, in its type and at its widths. `model` needs no weights."""
    chosen = chosen_kernels(config, model, jax.default_backend())
    mixer = model.blocks[0].attention
    features = doctor.Features(
        odd_length=config.train.seq_len % 2 == 1,
        segments=config.train.document_end is not None,
        sinks=mixer.sinks is not None,
    )
    checks = [
        doctor.attention_check(chosen.attention, model.dtype, mixer.head_dim, features._replace(window=has_window))
        for has_window in sorted({block.attention.window is not None for block in model.blocks})
    ]
    if chosen.experts and chosen.ragged_dot:
        layer = model.moe_layers[0]
        d_model, d_hidden = layer.d_model, layer.d_hidden // config.mesh.tensor
        if chosen.experts != fused.SEPARATE.name and isinstance(layer.experts, Experts):
            network = d_model, d_hidden, layer.experts.activation, layer.experts.down.bias is not None
            checks.append(doctor.experts_check(chosen.experts, model.dtype, *network, in_place=bool(chosen.transport)))
        else:
            widths = dict.fromkeys([(d_model, d_hidden), (d_hidden, d_model)])
            checks += [doctor.ragged_dot_check(chosen.ragged_dot, model.dtype, *pair) for pair in widths]
    if chosen.transport:
        checks.append(doctor.exchange_check(chosen.transport, model.dtype, mesh))
    return checks


def verify_kernels(config: Config, model: Transformer, mesh: Mesh) -> int:
    """Returns how many checks passed, which is all of them."""
    checks = kernel_checks(config, model, mesh)
    with jax.set_mesh(None):
        for result in map(doctor.run_check, checks):
            if not result.passed:
                fault = "cannot run" if result.error else "gives wrong results"
                raise RunError(f"A kernel {fault} here, so training has not started.\n{result}")
    return len(checks)


def has_user_routing(moe: MoEConfig) -> bool:
    return moe.router not in ROUTERS or moe.drop not in DROP_RULES


def leak(config: Config) -> str | None:
    """Why later tokens can change earlier outputs, if they can. A user's own parts are tried out."""
    if (moe := config.model.moe) is None:
        return None
    if moe.router in ("sinkhorn", "expert_choice"):
        return f"model.moe.router={moe.router} weighs each token against later ones"
    factors = moe.capacity_factor, moe.eval_capacity_factor
    binds = any(factor is not None and factor < moe.num_experts / moe.top_k for factor in factors)
    if binds and (moe.drop in ("priority", "random") or (moe.drop == "first_choice" and moe.top_k > 1)):
        return f"model.moe.drop={moe.drop} lets a later token take an earlier one's slot"
    if not imported_parts(config.model):
        return None
    make_layer = layer_factory(moe, config.model.dtype, allow_import=True)
    layer = make_layer(d_model=config.model.d_model, rngs=nnx.Rngs(config.seed))
    if check_causality(layer) and check_causality(nnx.view(layer, deterministic=True)):
        return None
    return f"moe.check_causality found a leak with router={moe.router} and drop={moe.drop}"


def leak_when_evaluated(config: Config, factors: Sequence[float | None]) -> str | None:
    """A rule that is causal in training, where nothing overflows, may leak at a tighter capacity, and the reverse."""
    if (moe := config.model.moe) is None:
        return None
    if moe.router == "sinkhorn":
        moe = moe.model_copy(update={"router": "top_k", "router_options": {}})  # As it evaluates.
    tightest = min(filter(None, factors), default=None)
    moe = moe.model_copy(update={"capacity_factor": tightest, "eval_capacity_factor": tightest})
    return leak(config.model_copy(update={"model": config.model.model_copy(update={"moe": moe})}))
