"""The runner of `make qualify`, on stand-in stages. CI also runs the real ones at smoke size."""

import sys

import pytest

from experiments.qualify import __main__ as qualify
from experiments.qualify.stages import STAGES


def stand_in(code):
    return lambda setup: [[sys.executable, "-c", code]]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(qualify, "_PROBE", "print('1 x cpu'); raise SystemExit('JAX finds no GPU.')")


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
