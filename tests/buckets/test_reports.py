"""Reports on what lies in a bucket."""

import re
import shutil
from pathlib import Path

import pytest

from moe import cli
from tests.buckets.test_runs import upload
from tests.study.test_report import no_plots  # noqa: F401
from tests.training.small import FIXTURES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("buckets"), pytest.mark.usefixtures("move_to", "no_plots")]


@pytest.mark.parametrize("stored", ["sweep_v1", "run_v1"])
def test_a_report_from_a_bucket_is_local_and_equals_that_from_a_folder(remote, stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upload(remote, FIXTURES / stored)
    folder = shutil.copytree(FIXTURES / stored, tmp_path / remote.prefix)
    assert cli.main(["report", remote.url]) == 0
    assert cli.main(["report", str(folder), "--out", "local"]) == 0
    (page,), local = Path("reports").glob("*/report.md"), Path("local/report.md")
    assert re.sub("moe report .*", "", page.read_text("utf-8")) == re.sub("moe report .*", "", local.read_text("utf-8"))
    assert "ragged-moe/buckets" not in page.read_text("utf-8")
    assert {method for method, _ in remote.requests} <= {"GET", "HEAD"}


def test_a_sweep_in_a_bucket_has_its_report_there(remote, monkeypatch, capsys):
    monkeypatch.chdir(FIXTURES)
    upload(remote, FIXTURES / "sweep_v1")
    assert cli.main(["sweep", "sweep.yaml", f"run_dir={remote.url}"]) == 0
    assert f"The report is {remote.url}/report.html" in capsys.readouterr().out
    assert b"Held-out loss" in bytes(remote.store.get("report.html").bytes())
