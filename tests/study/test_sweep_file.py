import datetime
import json
from pathlib import Path

import pytest

from moe import cli
from moe.config.overrides import as_changes
from moe.errors import UsageError
from moe.study.folder import SweepFolder, read_result, record_crash
from moe.study.sweep_file import load_sweep
from tests.training.small import FIXTURES

ROOT = Path(__file__).parents[2]
GRID = "grid: {model.moe.capacity_factor: [0.5, null]}\n"
SIZES = "sizes: {s: {model.d_model: 8, train.steps: 5}, l: {model.d_model: 16, train.steps: 50}}\n"
TUNE = "tune: {optimizer.learning_rate: [2e-3, 1e-3, 4e-3]}\n"


def configs(sweep):
    return {cell.setting: cell.config for cell in sweep.cells}


@pytest.fixture
def sweep_of(tmp_path):
    def load(text, *overrides):
        (tmp_path / "study.yaml").write_text(text)
        return load_sweep(tmp_path / "study.yaml", as_changes(overrides))

    return load


def test_the_layers_of_a_config_and_their_order(sweep_of, tmp_path):
    (tmp_path / "base.yaml").write_text("model: {d_model: 8, num_layers: 1, num_heads: 1}\ntrain: {steps: 1}")
    text = "base: base.yaml\noverrides: {model: {num_layers: 2}, train.steps: 2}\n"
    sweep = sweep_of(text + "settings:\n  plain:\n  2: {model.num_layers: 3}", "train.steps=4", "seeds=[5]")
    found = {name: (c.model.d_model, c.model.num_layers, c.train.steps) for name, c in configs(sweep).items()}
    assert found == {"plain": (8, 2, 4), "2": (8, 3, 4)}
    assert (sweep.keys.seeds, sweep.baseline, sweep.run_dir) == ([5], "plain", "runs/study")


def test_empty_headings_change_nothing_and_names_stay_as_typed(sweep_of):
    text = "base: {train.steps: 5, model.moe.top_k: 1}\noverrides:\n  train:\nrun_dir: 2025_01\nbaseline: none\n"
    sweep = sweep_of(text + "settings: {a: {model.moe: {}}, none: {}}")
    assert (configs(sweep)["a"].train.steps, configs(sweep)["a"].model.moe.top_k) == (5, 1)
    assert (sweep.baseline, sweep.run_dir) == ("none", "2025_01")


def test_a_grid_crosses_the_settings(sweep_of):
    sweep = sweep_of(GRID + "settings: {a: {}, b: {model.moe: null}}\neval_capacity_factors: [3, none]")
    assert list(configs(sweep)) == [f"{name}, capacity_factor={f}" for name in "ab" for f in ("0.5", "null")]
    assert [c.model.moe and c.model.moe.capacity_factor for c in configs(sweep).values()] == [0.5, None, None, None]
    assert (sweep.baseline, sweep.eval_capacity_factors) == ("a, capacity_factor=null", [0.5, 3])


def test_a_grids_names_tell_urls_apart_without_their_secrets(sweep_of):
    urls = ["https://host/a?key=hunter2", "https://host/a?key=hunter3", "https://me:hun@ter2@host/b", "https://host/c"]
    found = configs(sweep_of(json.dumps({"grid": {"data.val_path": urls}})))
    names = ["https://host/a?[1]", "https://host/a?[2]", "https://[3]@host/b", "https://host/c"]
    assert list(found) == [f"val_path={name}" for name in names]
    assert all(url in str(config.data.val_path) for url, config in zip(urls, found.values(), strict=True))
    options = {"callbacks.wandb": [{"project": "b", "api_key": "hunter2"}]}
    assert list(configs(sweep_of(json.dumps({"grid": options})))) == ['wandb={"project": "b", "api_key": "[1]"}']


def test_a_crash_is_recorded_without_the_secrets_of_a_url(tmp_path):
    record_crash(tmp_path, f"Error: Cannot read https://me:hunter2@host/a?key={'hunter2' * 99} now.")
    assert read_result(tmp_path)["error"] == "Error: Cannot read https://***@host/a?*** now."


def test_a_setting_may_leave_sizes_out_and_have_keys_of_its_own_at_each(sweep_of):
    settings = "settings: {a: {}, b: {sizes: [l]}, c: {model.moe: null, sizes: {s: {model.d_model: 24}, l: }}}"
    found = [(cell.size, cell.setting, cell.config.model.d_model) for cell in sweep_of(SIZES + settings).cells]
    assert found == [("s", "a", 8), ("s", "c", 24), ("l", "a", 16), ("l", "b", 16), ("l", "c", 16)]


def test_a_value_that_a_size_or_setting_gives_is_not_tuned(sweep_of):
    text = "tune: {optimizer.b1: [0.9, 0.8], model.moe.z_weight: [1, 2]}\nsizes: {s: , l: {optimizer.b1: 0.5}}\n"
    sweep = sweep_of(text + "settings: {a: {model.moe: {}}, dense: {model.moe: null}}")
    b1, z = {"optimizer.b1": [0.8, 0.9]}, {"model.moe.z_weight": [1, 2]}
    assert [cell.grid for cell in sweep.cells] == [b1 | z, b1, z, {}]


def test_settings_on_a_trunk_have_its_history_and_pay_for_it(sweep_of):
    shared = "overrides: {train.flops: 2e12, train.capacity_schedule: {0: null, 500: 2}}\n"
    sweep = sweep_of(GRID + shared + "branch_at: 400")
    tight, dropless = configs(sweep).values()
    planned = (
        sweep_of("settings: {a: {train.flops: 2e12, train.capacity_schedule: {0: null, 400: 0.5}}}").cells[0].config
    )
    assert (tight.train, dropless.train.capacity_schedule) == (planned.train, None)
    assert sweep.baseline == "capacity_factor=null"


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("seeds: [1]", "", "neither settings nor a grid"),
        (GRID + "sedes: [1]", "", "Did you mean 'seeds'"),
        (GRID + "train: {steps: 3}", "", "Config keys go under overrides"),
        (GRID + "seeds: [1, 1]", "", "a seed twice"),
        (GRID + "seeds: 3", "", "seeds is 3. Input should be a valid list"),
        (GRID + "baseline: dense", "", "baseline='dense' is no setting"),
        (GRID + "base: nowhere.yaml", "", "Cannot read .*nowhere.yaml"),
        (GRID + "settings: {a: {model.moe.capacity_factor: 1}}", "", "by the setting 'a' and by the grid"),
        (GRID, "model.moe.capacity_factor=2", "cannot be set for every run"),
        (GRID + "overrides: {train.capacity_schedule: {0: 1}}", "", "never applies"),
        (GRID, "seed=2", r"seeds=\["),
        ("grid: {train.steps: [1, 1]}", "", "comes up twice"),
        ("settings:\n  a:\n    model.moe.capacity_factor: 1,25", "", "line 3, setting 'a': .* is '1,25'"),
        ("grid: {train.steps: []}", "", r"grid.train.steps is \[\]"),
        ("settings: {a: {train.stpes: 1}}", "", "setting 'a': Unknown key train.stpes"),
        ("settings: {a: {}, a: {}}", "", "given twice"),
        (SIZES, "model.d_model=4", "what the size 's' sets"),
        (SIZES, "train.tokens=4096", "The length of a run is what the size 's' sets"),
        (SIZES + "settings: {a: {model.d_model: 4}}", "", "by the size 's', and for all sizes by the setting 'a'"),
        (SIZES + "settings: {a: {sizes: [s]}}", "", "baseline 'a' must run at every size, and lacks 'l'"),
        (SIZES + "settings: {a: {}, b: {sizes: [m]}}", "", "unknown size 'm'"),
        (SIZES + "settings: {a: {}, b: {sizes: {s: 4}}}", "", "Give a list of sizes, or config keys under each"),
        ("settings: {a: {sizes: [s]}}", "", "names sizes, and the sweep has none"),
        ("sizes:\n  s:\n    model.d_model: wide", "", "line 3, setting 'base': .* is 'wide'"),
        (SIZES + "branch_at: 2", "", "neither sizes nor tuned values can share"),
        (GRID + "cost: seconds", "", "cost needs sizes"),
        (GRID + "task_options: {limit: 1}", "", "task_options needs tasks"),
        (TUNE + "seeds: [1000]", "", "seed 1000 tunes"),
        (TUNE, "optimizer.learning_rate=1", "is what the sweep tunes"),
        (TUNE + "grid: {optimizer.learning_rate: [1, 2]}", "", "by tune and by the grid"),
        (TUNE + SIZES + "tune_sizes: [m]", "", "tune_sizes has 'm', which is no size"),
        (SIZES + "tune_sizes: s", "", "tune_sizes needs tune"),
        (TUNE + "sizes: {s: {optimizer.learning_rate: 1}, l: {}}\ntune_sizes: s", "", "'l' would take .* at size 's'"),
        (TUNE + "tune_settings: [bsae]", "", "Did you mean 'base'"),
        (TUNE + "settings: {a: {optimizer.learning_rate: 1}, b: {}}", "", "'b' would take .* from the baseline"),
        (TUNE + "settings: {a: {optimizer.learning_rate: 1}}", "", "no run is left to tune"),
        ("tune: {optimizer.learning_rate: [1, 1]}", "", "=1 twice"),
        ("tune: {optimizer.learning_rate: [1]}", "", "at least 2 items"),
        ("tune: {optimizer.name: [sgd, muon]}", "", "tune.optimizer.name is 'sgd'"),
        ("tune: {optimizer.learning_rat: [1, 2]}", "", "Unknown key optimizer.learning_rat"),
        ("tune:\n" + "".join(f"  key{i}: [1, 2, 3, 4]\n" for i in range(200)), "", "limit of 10,000 runs"),
        ("grid:\n" + "".join(f"  key{i}: [1, 2, 3, 4]\n" for i in range(200)), "", "limit of 10,000 runs"),
    ],
)
def test_mistakes_are_named(sweep_of, text, overrides, message):
    with pytest.raises(UsageError, match=message):
        sweep_of(text, *overrides.split())


@pytest.mark.parametrize("keys", ["model.moe.top_k: 9", "train.microbatches: 3", "train.seq_len: 1e6", "mesh.data: 99"])
def test_a_mistake_in_the_last_setting_stops_the_first(tmp_path, capsys, keys):
    (tmp_path / "s.yaml").write_text(f"settings: {{good: {{}}, bad: {{{keys}}}}}")
    assert cli.main(["sweep", str(tmp_path / "s.yaml"), f"run_dir={tmp_path / 'out'}"]) == 2
    assert capsys.readouterr().err.startswith("Error: Setting 'bad': ")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["smoke", "sweep", "gpu", "eight_gpus"])
def test_the_dense_model_of_each_study_has_equal_active_width(name):
    offline, plain = [("data.tokenizer", "bpe")], "balance loss" if name == "sweep" else "dropless"
    cells = load_sweep(ROOT / f"experiments/capacity/{name}.yaml", offline).cells
    experts, dense = ({c.size: c.config.model for c in cells if c.setting == own} for own in (plain, "dense"))
    widths = {size: experts[size].moe.top_k * experts[size].moe.d_hidden for size in dense}
    assert {size: model.d_hidden for size, model in dense.items()} == widths != {}


def test_all_runs_get_the_date_on_which_their_sweep_began(tmp_path):
    def dates(**keys):
        keys |= {"run_dir": str(tmp_path), "settings": {"a": {}, "b": {"model.num_layers": 1}}}
        sweep = load_sweep(keys, None, lambda run_dir: SweepFolder(run_dir).kept_keys())
        return {str(cell.config.data.date) for cell in sweep.cells}

    assert dates() <= {str(datetime.date.today() - datetime.timedelta(days)) for days in (0, 1)}
    manifest = json.loads((FIXTURES / "sweep_v1/sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    assert dates() == {"None"}  # Its runs have each kept their own.
    (tmp_path / "sweep.json").write_text(json.dumps(manifest | {"date": "2001-02-03"}))
    assert dates() == {"2001-02-03"}
    assert dates(overrides={"data.date": "2004-05-06"}) == {"2004-05-06"}
