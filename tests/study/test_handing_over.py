"""What a report leaves out, and its files for a paper."""

# ruff: noqa: F811

import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from moe import cli
from moe.study import figures
from moe.study.document import Contents, Heading, Table, to_latex, to_markdown
from moe.study.figures import losses
from moe.study.report import write_report
from tests.study.test_report import edit, folder, no_plots, table  # noqa: F401

NAME = r"_a $x$ & 5% {b} #1 ~^\ <c>|"


def test_a_dropless_sweep_on_one_device_has_no_word_of_capacity_or_devices(folder, monkeypatch):
    edit(folder / "sweep.json", lambda manifest: manifest["settings"].pop("tight"))
    edit(folder / "sweep.json", lambda manifest: manifest.update(eval_capacity_factors=[]))
    labels = []
    monkeypatch.setattr(Figure, "savefig", lambda own, *_, **__: labels.extend(t.get_text() for t in own.findobj(Text)))
    said = write_report(folder)
    text, _ = (folder / "report.md").read_text(encoding="utf-8").split("## To reproduce")
    text = re.sub(r"!\[.*", "", text)  # The names of files stay as they are.
    assert "training loss" in labels
    assert not re.search(
        r"(?i)capacity|drop(?!less)|slots|busiest device|exchange|evaluated", " ".join([said, text, *labels])
    )
    assert {"val_bits_per_byte_at_training_capacity", "drop_rate", "device_imbalance"} <= table(folder)[0].keys()


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize(("devices", "is_shown"), [(1, False), (2, True)])
def test_devices_have_columns_where_experts_span_them(folder, devices, is_shown):
    edit(folder / "sweep.json", lambda manifest: manifest["settings"]["tight"]["config"]["mesh"].update(expert=devices))
    write_report(folder)
    assert ("Device imbalance" in (folder / "report.md").read_text(encoding="utf-8")) == is_shown


def test_plots_keep_their_text_and_their_bytes_and_are_never_out_of_date(folder, tmp_path, monkeypatch):
    draw = figures.draw
    monkeypatch.setattr(figures, "draw", lambda own, *plots: draw(own, *{*plots} & {losses.loss_by_time}))
    edit(folder / "sweep.json", lambda manifest: manifest["settings"].update({NAME: manifest["settings"].pop("tight")}))
    assert cli.main(["report", str(folder), "--pdf", "--svg", "--latex"]) == 0
    assert cli.main(["report", "--svg", str(folder), "--out", str(tmp_path), "--pdf"]) == 0
    pdf, svg = ((folder / f"loss_by_time.{suffix}").read_bytes() for suffix in ("pdf", "svg"))
    assert [pdf, svg] == [(tmp_path / f"loss_by_time.{suffix}").read_bytes() for suffix in ("pdf", "svg")]
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert NAME in "".join(ElementTree.fromstring(svg).itertext())

    (folder / "mine.pdf").touch()
    edit(
        folder / "sweep.json", lambda manifest: manifest.update(settings={"dropless": manifest["settings"]["dropless"]})
    )
    write_report(folder)
    assert [path.name for suffix in ("png", "pdf", "svg") for path in folder.glob(f"*.{suffix}")] == ["mine.pdf"]
    assert "dense" not in (folder / "losses.tex").read_text()


@pytest.mark.usefixtures("no_plots")
def test_a_papers_own_files_are_not_overwritten(folder, tmp_path, capsys):
    (tmp_path / "cost.tex").write_text("Mine.")
    assert cli.main(["report", str(folder), "--latex", "--out", str(tmp_path)]) == 2
    assert "cost.tex is from no report" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.glob("*.*")] == ["Mine."]


def test_a_table_in_latex():
    assert to_latex(Table(["A_b", "5%"], [["[x]--y †", "-0.10 ± 0.02"]])).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"A\_b & 5\% \\",
        r"\midrule",
        r"{[}x]-{}-y \dag{} & $-$0.10 $\pm$ 0.02 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.exhaustive
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
@pytest.mark.usefixtures("no_plots")
def test_latex_compiles_every_table_and_prints_names_as_they_are(folder):
    name = r"[*] $x$ & 5% {b} #1 \input{a} <c>| --"
    edit(folder / "sweep.json", lambda manifest: manifest["settings"].update({name: manifest["settings"].pop("tight")}))
    write_report(folder, formats=["tex"])
    inputs = "\n\n".join(rf"\input{{{path.name}}}" for path in folder.glob("*.tex"))
    paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}"
    (folder / "paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=folder, check=True, capture_output=True)
    assert name in subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder, text=True)


def test_the_contents_link_to_the_anchors_that_github_gives():
    blocks = [Contents(), Heading("Size: 1.5 B"), Heading("Cost", 3), Heading("Cost")]
    assert to_markdown(blocks).startswith("- [Size: 1.5 B](#size-15-b)\n- [Cost](#cost-1)\n")
