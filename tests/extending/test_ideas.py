from pathlib import Path

import pytest

import moe
from moe.config.building import build_corpus
from moe.config.keys import flatten
from moe.config.loading import load_config
from moe.config.overrides import as_changes, dotted
from moe.config.yaml_text import read_mapping
from moe.study import identity
from moe.training.resolving import resolve
from tests.training.small import FIXTURES, SMALL, small_config

IDEAS = Path(__file__).parents[2] / "experiments/ideas"
CONFIGS = sorted(path for path in IDEAS.glob("*.yaml") if path.stem != "sweep")


def test_the_sweep_has_the_baseline_and_each_config():
    settings = read_mapping(IDEAS / "sweep.yaml")["settings"].values()
    swept, single = (
        [flatten(load_config(dict(dotted(keys)))) for keys in each]
        for each in (settings, [{}, *map(read_mapping, CONFIGS)])
    )
    assert sorted(map(str, swept)) == sorted(map(str, single))


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_an_idea_learns(config, tmp_path):
    keys = [f"train.objective_options.teacher={FIXTURES / 'run_v1'}"] * (config.stem == "distillation")
    keys += ["model.num_layers=2"] * (config.stem == "short_convolution")
    keys += ["mesh.fsdp=2", "mesh.expert=2"] * (config.stem == "latent_experts")
    run = moe.train(config, [*SMALL, *keys, "train.eval_every=3", f"run_dir={tmp_path}"])
    assert run.summary["causal"]
    assert run.summary["val_loss"] < run.metrics[2]["val_loss"] - 0.05


def test_a_sweep_notices_an_edit_in_any_file_that_a_run_imports_or_names(tmp_path, monkeypatch):
    files = {
        "own_loss.py": "import numpy\nfrom own_kit import first\ndef loss(model, batch, table):\n    import own_late\n",
        "own_kit/first.py": "from . import second\n",
        "own_kit/second.py": "a = 1\n",
        "own_late.py": "import own_loss\n",
        "table.txt": "1\n",
        "own_kit/unused.py": "a = 1\n",
    }
    (tmp_path / "own_kit").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    config = resolve(small_config("unused", "train.objective=own_loss:loss", "train.objective_options.table=table.txt"))
    corpus, noticed = build_corpus(config), []
    for name, text in files.items():
        before = identity.inputs_of(config, corpus, None)
        (tmp_path / name).write_text(f"{text}b = 2\n")
        noticed.append(identity.inputs_of(config, corpus, None) != before)
    assert noticed == [True] * 5 + [False]


@pytest.mark.exhaustive
def test_a_sweep_marks_an_architecture_that_peeks(tmp_path):
    overrides = dict(as_changes(SMALL))
    overrides["model.architecture"] = "tests.extending.mine:Net"
    settings = {"fair": {"optimizer.name": "optax:lion"}, "peeks": {"model.architecture_options.peeks": True}}
    rows = moe.sweep({"overrides": overrides, "settings": settings, "seeds": [0], "run_dir": tmp_path})
    assert [(row["status"], row["causal"]) for row in rows] == [("finished", True), ("finished", False)]
    assert "peeks †" in (tmp_path / "report.md").read_text()
