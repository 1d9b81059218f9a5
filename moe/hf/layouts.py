"""The names and layouts under which published files keep our arrays."""

from typing import NamedTuple


class Stored(NamedTuple):
    """Where a file keeps one of our arrays. `{block}` and `{expert}` stand for numbers."""

    name: str
    transposed: bool = False  # It is [out, in], where ours is [in, out].
    part: str = "whole"  # Of the outputs: "first" or "second" half, or "even" or "odd" ones.
    mxfp4: bool = False  # It is two tensors, ending in `_blocks` and `_scales`.


Layouts = dict[str, list[Stored]]  # Our name -> the known layouts. The first is the one we write.


def _in_blocks(ours: str, theirs: str, names: Layouts) -> Layouts:
    return {
        f"blocks.{{block}}.{ours}{name}": [s._replace(name=f"model.layers.{{block}}.{theirs}{s.name}") for s in layouts]
        for name, layouts in names.items()
    }


def _linears(**names: str) -> Layouts:
    kernels = {f"{ours}.kernel": [Stored(f"{theirs}.weight", True)] for ours, theirs in names.items()}
    return kernels | {f"{ours}.bias": [Stored(f"{theirs}.bias")] for ours, theirs in names.items()}


def _experts(block: str, gate: str, up: str, down: str) -> Layouts:
    """Returns two layouts: a tensor per expert as published, and the stacks that `transformers` holds."""
    stacked = {"gate": ("gate_up_proj", "first"), "up": ("gate_up_proj", "second"), "down": ("down_proj", "whole")}
    names = {"router.kernel": [Stored(f"{module}.gate.weight", True) for module in dict.fromkeys((block, "mlp"))]}
    for (ours, (joined, part)), single in zip(stacked.items(), (gate, up, down), strict=True):
        names[f"experts.{ours}.kernel"] = [
            Stored(f"{block}.experts.{{expert}}.{single}.weight", True),
            Stored(f"mlp.experts.{joined}", True, part),
        ]
    return _in_blocks("feed_forward.", "", names)


def _interleaved_experts() -> Layouts:
    stacked = {"gate": ("gate_up_proj", "even"), "up": ("gate_up_proj", "odd"), "down": ("down_proj", "whole")}
    names = _linears(router="router")
    for ours, (joined, part) in stacked.items():
        plain = Stored(f"experts.{joined}", part=part)
        names[f"experts.{ours}.kernel"] = [plain, plain._replace(transposed=True, mxfp4=True)]
        names[f"experts.{ours}.bias"] = [Stored(f"experts.{joined}_bias", part=part)]
    return _in_blocks("feed_forward.", "mlp.", names)


DENSE = {
    "embed.embedding": [Stored("model.embed_tokens.weight")],
    "norm.scale": [Stored("model.norm.weight")],
    "head.kernel": [Stored("lm_head.weight", True)],
    **_in_blocks(
        "",
        "",
        {
            "attention_norm.scale": [Stored("input_layernorm.weight")],
            "feed_forward_norm.scale": [Stored("post_attention_layernorm.weight")],
            "attention.query_norm.scale": [Stored("self_attn.q_norm.weight")],
            "attention.key_norm.scale": [Stored("self_attn.k_norm.weight")],
            "attention.sinks": [Stored("self_attn.sinks")],
        },
    ),
    **_in_blocks("attention.", "self_attn.", _linears(query="q_proj", key="k_proj", value="v_proj", out="o_proj")),
    **_in_blocks("feed_forward.", "mlp.", _linears(gate="gate_proj", up="up_proj", down="down_proj")),
}
_NETWORK = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}

MIXTRAL = DENSE | _experts("block_sparse_moe", "w1", "w3", "w2")
QWEN = DENSE | _experts("mlp", *_NETWORK.values())
GPT_OSS = DENSE | _interleaved_experts()
GATED_SHARED = (
    QWEN
    | _in_blocks("feed_forward.shared.", "mlp.shared_expert.", _linears(**_NETWORK))
    | _in_blocks("feed_forward.shared.", "mlp.", _linears(output_gate="shared_expert_gate"))
)
DEEPSEEK = (
    QWEN
    | _in_blocks("feed_forward.shared.", "mlp.shared_experts.", _linears(**_NETWORK))
    | _in_blocks("feed_forward.router.", "mlp.gate.", {"selection_bias": [Stored("e_score_correction_bias")]})
    | _in_blocks(
        "attention.",
        "self_attn.",
        {
            **_linears(query_down="q_a_proj", query_up="q_b_proj", kv_down="kv_a_proj_with_mqa", kv_up="kv_b_proj"),
            "query_latent_norm.scale": [Stored("q_a_layernorm.weight")],
            "kv_latent_norm.scale": [Stored("kv_a_layernorm.weight")],
        },
    )
)
GRANITE = DENSE | _in_blocks(
    "feed_forward.",
    "block_sparse_moe.",
    {
        "router.kernel": [Stored("router.layer.weight", True), Stored("router.weight", True)],
        **{
            f"experts.{ours}.kernel": [
                Stored("input_linear.weight", True, part),
                Stored("experts.gate_up_proj", True, part),
            ]
            for ours, part in (("gate", "first"), ("up", "second"))
        },
        "experts.down.kernel": [Stored("output_linear.weight", True), Stored("experts.down_proj", True)],
    },
)
