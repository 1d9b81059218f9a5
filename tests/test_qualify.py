"""The runner of `make qualify`, on stand-in stages. CI also runs the real ones at smoke size."""

import importlib.util
import sys
import types
import zipfile

import numpy as np
import pytest

from experiments.qualify import __main__ as qualify
from experiments.qualify import offline, scheduler
from experiments.qualify.stages import STAGES


def stand_in(code):
    return lambda setup: [[sys.executable, "-c", code]]


PROBE = qualify._probe


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(qualify, "_probe", lambda _: qualify.Machine("1 x cpu", 0, "JAX finds no GPU.", 1000))


def test_a_stage_that_fails_or_hangs_stops_no_other_and_can_be_run_again_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(qualify, "STAGE_SECONDS", 3)
    monkeypatch.setitem(STAGES, "doctor", stand_in("raise SystemExit('the cause')"))
    monkeypatch.setitem(STAGES, "tests", stand_in("import signal; signal.pause()"))
    monkeypatch.setitem(STAGES, "tune", stand_in("import os; print(os.environ['MOE_TILES'])"))
    flags = ["--smoke", "--out", str(tmp_path)]
    assert qualify.main([*flags, "--stage=doctor", "--stage=tests", "--stage=tune"]) == 1
    report = (tmp_path / "report.md").read_text()
    for text in ("| doctor | failed with exit code 1 |", "| tests | out of time |", "| tune | passed |"):
        assert text in report
    assert "\n    the cause\n" in report
    assert f"\n    {tmp_path / 'tiles.json'}\n" in report

    monkeypatch.setitem(STAGES, "doctor", stand_in("pass"))
    assert qualify.main([*flags, "--stage=doctor"]) == 0
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("| doctor | passed |", "| tests | out of time |", "| train | not run |"))
    assert "the cause" not in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "JAX finds no GPU. To try the stages on a CPU, add --smoke"),
        (["--smoke", "doctor"], "Name a stage with --stage"),
        (["--smoke", "--config", "nothing.yaml"], "is no file"),
        (["--smoke", "--out", "."], "holds something else"),
    ],
)
def test_mistakes(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").mkdir()
    with pytest.raises(SystemExit, match="2"):
        qualify.main(words)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["train"]


@pytest.mark.slow
def test_a_disk_without_room_for_the_checkpoint_is_refused_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(qualify, "_probe", lambda keys: PROBE(keys)._replace(cards=1))
    monkeypatch.setattr(qualify.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=16e9))
    with pytest.raises(SystemExit, match="2"):
        qualify.main(["--out", str(tmp_path / "new" / "out")])
    assert "16.0 GB free, and these stages need 17.0" in capsys.readouterr().err  # 1,246M parameters, and 2 GB.
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("cards", "status"), [(1, "skipped"), (8, "passed")])
def test_the_expert_mesh_needs_several_cards(cards, status, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(qualify, "_probe", lambda _: qualify.Machine("cards", cards, None, 10**18))
    monkeypatch.setattr(qualify, "_OTHER_BYTES", 0)
    monkeypatch.setattr(qualify, "_run", lambda command, *_: commands.append(command) or "passed")
    monkeypatch.setattr("experiments.qualify.report._training", lambda _: "")
    assert qualify.main(["--stage=mesh", "--out", str(tmp_path)]) == 0
    assert f"| mesh | {status} |" in (tmp_path / "report.md").read_text()
    wanted = {"mesh.expert=8", "train.steps=100", "train.eval_every=50"}
    assert [wanted <= set(command) for command in commands] == ([True] if cards > 1 else [])


def test_training_comes_first_and_has_all_its_time(tmp_path, monkeypatch):
    given = {}

    def run_stage(stage, setup, seconds, machine):
        given[stage] = seconds
        return qualify.Outcome("passed", 0, machine)

    monkeypatch.setattr(qualify, "run_stage", run_stage)
    monkeypatch.setattr(qualify, "write_report", lambda out: out)
    assert qualify.main(["--smoke", "--out", str(tmp_path)]) == 0
    assert next(iter(given.items())) == ("train", qualify.STAGE_SECONDS)


def test_the_scheduler_is_judged_by_the_array_that_differs_most():
    want = {"large": np.full(100, 50.0), "small": np.array([3e-3, 4e-3]), "count": 1}
    assert scheduler.difference(want | {"small": np.array([3e-3, 5e-3])}, want) == pytest.approx(0.2)
    assert not scheduler.difference(want | {"small": np.array([np.nan, 4e-3])}, want) <= scheduler.LIMIT


def write_wheel(folder, name, needs=()):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1", *(f"Requires-Dist: {one}" for one in needs)]
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("pip"), reason="needs pip")
def test_a_node_gets_what_it_lacks_from_the_wheels_and_keeps_its_jax(tmp_path, monkeypatch, capsys):
    write_wheel(tmp_path, "lacking", ["jax", "further"])
    write_wheel(tmp_path, "jax")
    started = []
    monkeypatch.setattr(offline, "ROOT", tmp_path)
    monkeypatch.setattr(offline, "WHEELS", tmp_path)
    monkeypatch.setattr(offline, "_requirements", lambda: ["lacking"])
    monkeypatch.setattr(offline.os, "execve", lambda *arguments: started.extend(arguments))
    with pytest.raises(SystemExit, match="2"):
        offline.qualify([])
    assert "lacks what pip names above" in capsys.readouterr().err

    write_wheel(tmp_path, "further")
    offline.qualify(["--smoke"])
    assert sorted(path.name for path in (tmp_path / ".venv-offline").glob("*.py")) == ["further.py", "lacking.py"]
    assert started[1][-2:] == ["experiments.qualify", "--smoke"]
    assert str(tmp_path / ".venv-offline") in started[2]["PYTHONPATH"]
