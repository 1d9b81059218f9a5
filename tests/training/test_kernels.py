"""What the trainer says that it runs on is what its program holds."""

import pytest

from moe.config.kernels import Kernels, kernels_of, runnable_here
from moe.config.models import abstract_model
from moe.errors import UsageError
from moe.ops import native
from moe.training import messages, preflight
from tests.helpers import ON_GPU, exhaustive_if, has_mosaic, slow_if
from tests.training.small import column, small_config, small_step, train

pytestmark = pytest.mark.skipif(ON_GPU, reason="is about the defaults on CPU")
TENSOR_TRAIN = "model.moe.experts=tensor_train"
IN_LOOPS = ["model.num_layers=2", "model.scan_blocks=true", "model.remat=true", "train.microbatches=2"]
FUSED_CALLS = {"attention_backward", "experts_backward"}


def chosen(platform, *overrides, is_packed=False):
    config = small_config("unused", *overrides)
    return kernels_of(abstract_model(config.model), platform, seq_len=config.train.seq_len, is_packed=is_packed)


@pytest.mark.parametrize(
    ("overrides", "line", "native_calls"),
    [
        ([], "attention=native, experts=native (fused)", FUSED_CALLS),
        (IN_LOOPS, "attention=native, experts=native (fused)", FUSED_CALLS),
        (
            ["model.moe.implementation=tiled", "model.attention=strips"],
            "attention=strips, experts=separate, ragged_dot=tiled",
            set(),
        ),
        (
            ["model.lora.rank=2"],
            "attention=native, experts=separate, ragged_dot=native",
            {"attention_backward", "matmul"},
        ),
        (
            [TENSOR_TRAIN, "model.moe.experts_options.implementation=xla"],
            "attention=native, experts=separate, ragged_dot=xla",
            {"attention_backward"},
        ),
    ],
)
def test_the_banner_names_the_kernels_in_the_step(overrides, line, native_calls):
    config = small_config("unused", *overrides)
    with small_step(*overrides) as step:
        text = step.traced[1.0].lower().as_text()
    assert messages.about_the_machine(config, step.mesh, chosen("cpu", *overrides))[2] == f"Kernels: {line}"
    calls = ("attention_backward", "experts_backward", "matmul")
    assert {name for name in calls if f'kernel = "{name}"' in text} == native_calls


@has_mosaic
@pytest.mark.usefixtures("no_races")
@pytest.mark.parametrize(
    "keys",
    [
        slow_if(True, "mesh.expert=1"),
        exhaustive_if(True, "mesh.expert=2 model.remat=selective"),
        exhaustive_if(True, "mesh.expert=2 model.moe.transport=rounds model.moe.capacity_factor=null"),
    ],
)
def test_a_run_on_mosaic_has_the_losses_of_one_on_tiled(keys, tmp_path):
    def run(name):
        # Plain SGD in long strides, so that a gradient of the wrong size shows.
        sgd = "optimizer.name=sgd", "optimizer.learning_rate=1", "optimizer.warmup_steps=0", "optimizer.clip_norm=null"
        short = "model.dtype=bfloat16", "train.steps=3", "train.eval_tokens=128"
        # Each token asks for every expert, so rounding tips no choice.
        layer = "model.moe.top_k=4", "model.moe.capacity_factor=0.7", f"model.moe.implementation={name}"
        train(small_config(tmp_path / name, *sgd, *short, *layer, *keys.split()))
        return [column(tmp_path / name, figure) for figure in ("loss", "grad_norm")]

    (losses, norms), (want_losses, want_norms) = run("mosaic_interpret"), run("tiled")
    assert losses == pytest.approx(want_losses, abs=2e-3)
    assert norms == pytest.approx(want_norms, rel=0.01)
    assert losses[-1] < losses[0] - 0.1


def test_on_a_gpu():
    assert chosen("gpu", is_packed=True) == Kernels("triton", "triton", "triton")
    assert chosen("gpu", "model.moe.implementation=triton_separate")[1:3] == ("separate", "triton_separate")
    assert chosen("gpu", TENSOR_TRAIN, "model.moe.experts_options.implementation=tiled").ragged_dot == "tiled"
    with pytest.raises(UsageError, match=r"In model\.moe: implementation='native' needs a CPU, and JAX is on cuda"):
        chosen("gpu", "model.moe.implementation=native")


def test_a_gpu_kernel_among_the_experts_options_is_refused_and_gives_way_on_loading():
    overrides = TENSOR_TRAIN, "model.moe.experts_options={implementation: triton, rank: 2}"
    with pytest.raises(UsageError, match="implementation='triton' needs an NVIDIA GPU"):
        chosen("cpu", *overrides)
    with pytest.warns(match=r"\['triton'\], which cannot run here"):
        assert runnable_here(small_config("unused", *overrides).model).moe.experts_options == {"rank": 2}


def test_without_a_compiler(monkeypatch):
    monkeypatch.setattr(native, "why_missing", lambda: "there is none")
    assert chosen("cpu") == Kernels("strips", "separate", "tiled")
    with pytest.warns(match="native"):
        assert runnable_here(small_config("unused", "model.attention=native").model).attention is None


def test_experts_that_do_not_split_over_the_tensor_axis_are_named():
    def warning(*overrides):
        config = small_config("unused", "mesh.tensor=2", *overrides)
        return "".join(preflight.warnings_about(config, abstract_model(config.model)))

    assert not warning()
    assert "TensorTrainExperts does not declare that it splits" in warning(TENSOR_TRAIN)
