import csv
import dataclasses

import numpy as np
import pytest

from experiments.benchmarks import jax_contenders
from experiments.benchmarks.__main__ import main
from experiments.benchmarks.cases import SIZES
from experiments.benchmarks.report import Result, against_pytorch
from experiments.benchmarks.suites import SUITES
from moe.config.models import abstract_model
from moe.model.cost import size
from tests.layers.cases import make_inputs, make_layer


def test_the_one_hot_contender_computes_what_our_layer_does():
    layer, x = make_layer(capacity_factor=1.25), make_inputs()[0]
    y, stats = layer(x)
    assert stats.drop_rate > 0
    np.testing.assert_allclose(jax_contenders.one_hot_moe(layer, x), y, atol=1e-5)


def test_the_summary_takes_pytorchs_fastest_form_and_its_leanest():
    forms = {"ours": (1, 10), "dense product in PyTorch": (1.5, 1), "PyTorch a": (4, 20), "PyTorch b": (2, 30)}
    results = [Result("op", "x", name, 0, 0, r, r / 2, 2 * r, 0, mib) for name, (r, mib) in forms.items()]
    assert against_pytorch(results).endswith("\n| op | x | PyTorch b | 0.50 (0.25 to 1.00) | 10 | 20 |")


@pytest.mark.slow
def test_pytorchs_step_multiplies_its_experts_in_bfloat16_when_ours_does(monkeypatch):
    torch = pytest.importorskip("torch")
    from experiments.benchmarks import torch_contenders

    types, grouped_mm = set(), torch.nn.functional.grouped_mm

    def spy(lhs, rhs, **options):
        types.update((lhs.dtype, rhs.dtype))
        return grouped_mm(lhs, rhs, **options)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", spy)
    case = dataclasses.replace(SIZES["smoke"].steps[0], dtype="bfloat16")
    torch_contenders.step(case, jax_contenders.step_config(case), compiles=False)
    assert types == {torch.bfloat16}


@pytest.mark.parametrize("case", SIZES["gpu"].steps, ids=str)
def test_the_weights_of_all_four_contenders_take_under_half_of_an_80_gb_card(case):
    model = abstract_model(jax_contenders.step_config(case).model)
    # Float32 weights, gradients and two moments, and the weights and gradients in bfloat16.
    assert 4 * 20 * size(model) < 40e9


@pytest.mark.exhaustive
def test_every_suite_runs_and_is_reported(tmp_path):
    main(["--sizes=smoke", "--rounds=1", "--turn=0", "--no-compile", "--no-keep-freed-memory", f"--out={tmp_path}"])
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert {row["suite"] for row in rows} == set(SUITES)
    assert all(float(row["peak_mib"]) > 0 for row in rows if row["suite"] != "generation")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
