import csv

import numpy as np

from experiments.benchmarks import jax_contenders
from experiments.benchmarks.__main__ import main
from experiments.benchmarks.suites import SUITES
from tests.layers.cases import make_inputs, make_layer


def test_the_one_hot_contender_computes_what_our_layer_does():
    layer, x = make_layer(capacity_factor=1.25), make_inputs()[0]
    y, stats = layer(x)
    assert stats.drop_rate > 0
    np.testing.assert_allclose(jax_contenders.one_hot_moe(layer, x), y, atol=1e-5)


def test_every_suite_runs_and_is_reported(tmp_path):
    main(["--sizes", "smoke", "--rounds", "1", "--out", str(tmp_path)])
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert {row["suite"] for row in rows} == set(SUITES)
    assert all(float(row["peak_mib"]) > 0 for row in rows)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
