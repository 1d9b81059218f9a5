"""The figures that the capacity study works out from logged loads, and the tables that it makes of them."""

import csv
import itertools

import numpy as np
import pytest

import moe
from experiments.capacity import collect, tables
from experiments.capacity.arms import AS_TRAINED, DROPLESS, GUEST, RESULTS, SIZES, Arm, Results
from moe.study.document import to_markdown
from tests.training.small import SMALL


def test_experts_are_repacked_by_earlier_loads_alone():
    early, late = np.zeros((2, 16), int)
    early[[0, 1]], late[[2, 3]] = 5, 5
    kept = np.array([early] * 20 + [late] * 20)[:, None]
    busiest = collect.repacked(kept).reshape(40, 8, 2).sum(2).max(1)
    # Each pair of busy experts shares a device until the ten rows before have shown it.
    assert busiest[:20].tolist() == [10] * 10 + [5] * 10
    assert busiest[30:].tolist() == [5] * 10
    np.testing.assert_array_equal(collect.repacked(kept)[20:30], collect.repacked(kept[:30])[20:])


def test_the_page_has_the_tables_of_the_csv_files():
    page = (RESULTS.parent / "README.md").read_text(encoding="utf-8")
    for table in tables.tables():
        assert to_markdown([table]).strip() in page, "Run python -m experiments.capacity.tables"


def test_an_arm_is_charged_for_its_busiest_device():
    """The baseline's loss is 1 + 8 / sqrt(cost), and the pool's is what the baseline has at four times the cost."""
    rows = []
    for (size, cost), seed in itertools.product(zip(SIZES, (16, 64, 256), strict=True), (0, 1)):
        for arm, busiest, further in [(Arm("balance loss"), 1, 1), (GUEST, 0.8, 1), (Arm("pool"), 0.5, 4)]:
            row = arm._asdict() | {"size": size, "seed": seed, "flops": cost, "busiest_flops": busiest * cost}
            rows.append(row | {DROPLESS: 1 + 8 / (further * cost) ** 0.5, AS_TRAINED: 1 + 8 / cost**0.5})

    def multiplier(*arms, **options):
        return np.exp(Results(rows).comparison(*arms, **options).log_multiplier.mean)

    assert multiplier(GUEST) == pytest.approx(1.25)
    assert multiplier(GUEST, cost="flops") == pytest.approx(1)
    assert multiplier(Arm("pool")) == pytest.approx(8, 1e-4)
    assert multiplier(Arm("pool"), loss=AS_TRAINED) == pytest.approx(2)
    assert multiplier(Arm("pool"), GUEST, sizes=["medium"]) == pytest.approx(6.4, 1e-4)


@pytest.mark.exhaustive
def test_the_row_of_a_guest_is_that_of_a_run_with_one(tmp_path):
    keys = [*SMALL, "model.moe.num_experts=16", "model.moe.capacity_factor=null", "train.log_every=1"]
    sweep = {"settings": {"plain": {}, "guest": {"model.moe.guest_experts": 1}}, "seeds": [0]}
    moe.sweep(sweep | {"run_dir": str(tmp_path / "sweep")}, keys)
    for _ in range(2):
        collect.collect(tmp_path / "sweep", tmp_path / "arms.csv")
    rows = list(csv.DictReader((tmp_path / "arms.csv").read_text().splitlines()))
    by_name = {(row["setting"], row["placement"]): row for row in rows}
    assert len(rows) == len(by_name) == 8
    for name in ("device_imbalance", "busiest_flops", "exchange_bytes"):
        worked_out, trained, plain = (
            float(by_name[key][name]) for key in [("plain", "one_guest"), ("guest", "in order"), ("plain", "in order")]
        )
        assert worked_out == pytest.approx(trained, 1e-6)
        assert worked_out < plain
