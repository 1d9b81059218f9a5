import copy
import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from moe import cli
from moe.study import figures
from moe.study.document import to_csv
from moe.study.figures import drops
from moe.study.figures import losses as loss_plots
from moe.study.figures.canvas import Canvas
from moe.study.folder import SweepFolder
from moe.study.ladder import read_ladder
from moe.study.report import write_report
from tests.training.small import FIXTURES


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "sweep_v1", tmp_path / "sweep")


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(figures, "draw", lambda *_: [])


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def result(folder, setting, seed):
    return next(folder.glob(f"runs/{setting}-*/seed-{seed}/result.json"))


def set_losses(folder, **by_setting):
    for setting, losses in by_setting.items():
        for seed, loss in enumerate(losses):
            path = result(folder, setting, seed)
            edit(path, lambda r, loss=loss: [e.update(val_bits_per_byte=loss) for e in r["evaluations"].values()])


def table(folder):
    return list(csv.DictReader((folder / "results.csv").read_text(encoding="utf-8").splitlines()))


def test_a_sweep_of_format_version_1_needs_no_run_again(folder, monkeypatch, capsys, no_plots):
    monkeypatch.chdir(FIXTURES)
    assert cli.main(["sweep", "sweep.yaml", f"run_dir={folder}"]) == 0
    assert capsys.readouterr().out.startswith("6 runs, 0 still to do")
    row, run_dir = table(folder)[1], result(folder, "tight", 1).parent
    summary, tight = (json.loads((run_dir / name).read_text()) for name in ("summary.json", "result.json"))
    assert (row["setting"], row["seed"], row["slots_per_expert"]) == ("tight", "1", "2")
    assert float(row["val_bits_per_byte"]) == summary["val_bits_per_byte"]
    assert float(row["val_bits_per_byte_at_training_capacity"]) == tight["evaluations"]["0.5"]["val_bits_per_byte"]
    assert float(table(folder)[2]["expert_flops_per_token"]) == 2 * 6 * 3 * 8 * 8


@pytest.mark.parametrize(
    ("dense", "verdict", "cells"),
    [
        (
            (2.100, 3.102),
            "“dropless” wins. Its lead over the next, “dense”, is 0.1010 ± 0.0127 bits",
            "+0.1010 ± 0.0127 | worse",
        ),
        ((2.1, 2.95), "no winner. “dropless” .* from “dense”. Its lead", "+0.0250 ± 0.9530 | undecided"),
    ],
)
def test_a_winner_is_named_only_outside_seed_noise(folder, no_plots, dense, verdict, cells):
    set_losses(folder, dropless=(2, 3), tight=(2.5, 3.501), dense=dense)
    assert re.match(f"At the training capacity: {verdict}", write_report(folder))
    assert cells in (folder / "report.md").read_text(encoding="utf-8")


def test_noise_alone_and_a_single_seed_tell_nothing_apart(folder, no_plots):
    set_losses(folder, dropless=(2, 3), tight=(2.1, 2.95), dense=(1.9, 3.2))
    assert (
        "no winner. “dropless” has the lowest loss, but cannot be told apart from “tight” and “dense”."
        in write_report(folder)
    )
    edit(folder / "sweep.json", lambda manifest: manifest.update(seeds=[0]))
    assert "with one seed" in write_report(folder)


def test_a_setting_that_leaks_wins_only_where_nothing_is_dropped(folder, no_plots):
    set_losses(folder, dropless=(2, 3), tight=(1, 2.001), dense=(2.5, 3.501))
    edit(result(folder, "tight", 0), lambda r: r.update(leak="it peeks"))
    findings = "causal settings: “dropless” wins.*Evaluated dropless: “tight” wins.*† marks “tight”.*it peeks"
    assert re.search(findings, write_report(folder), re.DOTALL)
    assert table(folder)[0]["causal"] == "False"


@pytest.mark.parametrize(
    ("tight", "margin", "cell", "advice"),
    [
        (
            (2.0040, 3.0042),
            0.01,
            "+0.0041 ± 0.0013 | equivalent",
            "use “tight”, the tightest setting shown to lose at most 0.01",
        ),
        (
            (2.0040, 3.0042),
            0.005,
            "+0.0041 ± 0.0013 | worse",
            "no tighter setting is shown .* nearest is “tight”",
        ),
        ((1.9, 3.1), 0.01, "+0.0000 ± 1.2706 | undecided", "no tighter setting is shown"),
    ],
)
def test_equivalence_needs_the_whole_interval_within_the_margin(folder, no_plots, tight, margin, cell, advice):
    set_losses(folder, dropless=(2, 3), tight=tight, dense=(2, 3))
    edit(folder / "sweep.json", lambda manifest: manifest.update(margin=margin))
    said = write_report(folder)
    assert re.search(f"To serve at the training capacity: {advice}", said)
    flops = {row["setting"]: [] for row in table(folder)}
    for row in table(folder):
        flops[row["setting"]].append(float(row["expert_flops_per_token"] or 0))
    assert f"{sum(flops['tight']) / sum(flops['dropless']):.0%} of the expert FLOPs" in said
    report = (folder / "report.md").read_text(encoding="utf-8")
    assert cell in report
    assert report.splitlines()[-1].startswith("To serve dropless")


def test_a_stored_exchange_buffer_of_a_row_per_assignment_reads_as_a_row_per_token(folder, no_plots):
    set_losses(folder, dropless=(2, 3), tight=(2, 3.0001), dense=(2, 3))
    stored = json.loads(result(folder, "dropless", 0).read_text())["exchange_bytes"]
    # As with two experts on each device, when a token came once for each.
    edit(result(folder, "dropless", 0), lambda r: r.update(exchange_bytes=2 * stored))
    said = write_report(folder)
    assert [row["exchange_bytes"] for row in table(folder) if row["setting"] == "dropless"] == [str(stored)] * 2
    assert "use “tight”" in said
    assert "exchange buffer" not in said  # The baseline's is a worst case.


def test_a_carriage_return_in_a_name_splits_no_row(folder):
    edit(folder / "sweep.json", lambda m: m["settings"].update({"a\r=1+1": m["settings"].pop("tight")}))
    rows = list(csv.DictReader(io.StringIO(to_csv(read_ladder(SweepFolder(folder)).table()), newline="")))
    assert sorted(row["setting"] for row in rows) == sorted(["a\r=1+1", "dense", "dropless"] * 2)


def test_nothing_looser_than_the_baseline_is_advised(folder, no_plots):
    set_losses(folder, dropless=(2, 3), tight=(2, 3.0001), dense=(2, 3))
    edit(folder / "sweep.json", lambda manifest: manifest.update(baseline="tight"))
    assert "To serve" not in write_report(folder)


def test_a_grid_has_a_line_per_rule_and_its_answer_is_the_tightest_causal_setting(folder):
    manifest = json.loads((folder / "sweep.json").read_text())
    tight = manifest["settings"].pop("tight")
    gaps = {
        ("position", 1.0): 0.1,
        ("position", 0.5): 0.3,
        ("position", 2.0): 0,
        ("paced", 0.5): 0.05,
        ("paced", 1.0): 0.002,
    }
    gaps |= {("priority", 0.5): 0, ("priority", 1.0): 0, ("random", 0.5): 0.2}
    set_losses(folder, dropless=(2, 3), dense=(2.3, 3.5))
    for (rule, factor), gap in gaps.items():
        name, config = f"{rule}{factor}", copy.deepcopy(tight["config"])
        config["model"]["moe"] |= {"drop": rule, "capacity_factor": factor}
        config["train"] |= {"flops": 1e9, "steps": int(10 / factor)}
        manifest["settings"][name] = {"folder": f"{name}-0", "config": config}
        shutil.copytree(folder / "runs" / tight["folder"], folder / "runs" / f"{name}-0")
        for seed in (0, 1):
            leak = {"leak": "it peeks" if rule == "priority" else None}
            edit(
                result(folder, name, seed),
                lambda r, own=leak, f=str(factor): r.update(own, evaluations={f: r["evaluations"]["0.5"]}),
            )
        set_losses(folder, **{name: (2 + gap, 3.0001 + gap)})
    (folder / "sweep.json").write_text(json.dumps(manifest))
    for path in folder.glob("runs/*/*/result.json"):
        edit(path, lambda r: r.update(dense_flops_per_token=1000))

    assert "To serve at the training capacity: use “paced1.0”" in write_report(folder)
    study = read_ladder(SweepFolder(folder)).studies[None]
    axes = loss_plots.loss_by_factor(Canvas(study)).axes[0]
    lines = {bars.get_label(): bars.lines[0].get_xydata().round(3).tolist() for bars in axes.containers}
    assert lines == {
        "drop=position": [[0.5, 0.3], [1, 0.1], [2, 0]],
        "drop=paced": [[0.5, 0.05], [1, 0.002]],
        "drop=priority †": [[0.5, 0], [1, 0]],
        "dense": [[2.075, 0.4]],
    }
    row = next(row for row in table(folder) if row["setting"] == "dropless")
    assert float(row["flops"]) == int(row["tokens"]) * (1000 + 2 * 6 * 3 * 8 * 8)
    assert (folder / "loss_by_flops.png").exists()


def test_another_objective_is_named_and_its_code_not_imported(folder, no_plots):
    edit(folder / "sweep.json", lambda sweep: sweep["settings"]["tight"]["config"]["train"].update(objective="no:such"))
    assert "For “tight”, the training loss is that of another objective" in write_report(folder)


def test_without_bytes_every_figure_is_in_nats_per_token(folder, monkeypatch):
    edit(folder / "sweep.json", lambda manifest: manifest.update(measure="val_loss"))
    for path in folder.glob("runs/*/*/*.json*"):
        path.write_text(re.sub(r'("val_bits_per_byte": )[\d.]+', r"\1null", path.read_text()))
    labels = []
    monkeypatch.setattr(Figure, "savefig", lambda own, *_, **__: labels.extend(t.get_text() for t in own.findobj(Text)))
    assert "nats per token" in write_report(folder)
    assert "held-out nats per token" in labels
    assert not re.search("(?i)bits|per.byte", " ".join(labels) + (folder / "report.md").read_text(encoding="utf-8"))
    row, tight = table(folder)[1], json.loads(result(folder, "tight", 1).read_text())
    assert float(row["val_loss_at_training_capacity"]) == tight["evaluations"]["0.5"]["val_loss"]
    assert {name: cell for name, cell in row.items() if "bits" in name} == {"val_bits_per_byte": ""}

    edit(folder / "sweep.json", lambda m: m["settings"]["tight"]["config"]["data"].update(tokenizer="bpe"))
    monkeypatch.setattr(figures, "draw", lambda *_: [])
    assert "“tight” is not ranked: it has another tokenizer than “dropless”" in write_report(folder)


def test_layers_may_differ_in_their_number_of_experts(folder):
    counts = {"requested": [[2, 6], [4, 1, 3, 0]], "kept": [[2, 4], [2, 1, 2, 0]], "dropped": [[0, 2], [2, 0, 1, 0]]}
    for seed in (0, 1):
        edit(result(folder, "tight", seed), lambda r: r["evaluations"]["0.5"].update(counts))
    ladder = read_ladder(SweepFolder(folder))
    assert ladder.table()[0]["load_imbalance"] == (6 / 4 + 4 / 2) / 2
    canvas = Canvas(ladder.studies[None])
    assert drops.drops_by_layer(canvas).axes[0].lines[0].get_ydata().tolist() == [2 / 8, 3 / 8]
    assert drops.expert_load(canvas).axes[1].lines[0].get_ydata().tolist() == [1, (0.5 + 1) / 2, 0.5, 0]


def test_other_data_is_not_ranked(folder, no_plots):
    edit(
        result(folder, "tight", 0).with_name("summary.json"),
        lambda summary: summary["data"].update(held_out_sha256="0"),
    )
    assert "“tight” is not ranked: it holds out other text than “dropless”" in write_report(folder)
    assert re.search(r"\| tight \| 2 \| [\d. ±]+ \| \W \| holds", (folder / "report.md").read_text(encoding="utf-8"))


def test_the_page_is_whole_with_failed_runs_and_hostile_names(folder):
    name = '=1+1 <script>alert("$\\x$")</script> | ![a](b)'
    edit(folder / "sweep.json", lambda manifest: manifest["settings"].update({name: manifest["settings"].pop("tight")}))
    edit(result(folder, "dropless", 0), lambda r: r.update(status="crashed", error="<b>no memory"))
    result(folder, "dropless", 1).unlink()
    skipped = result(folder, "dense", 0).with_name("metrics.jsonl")
    skipped.write_text(re.sub(r'"(loss|val_bits_per_byte)": [^,]+', r'"\1": null', skipped.read_text(), count=2))
    assert "2 of 6 runs are not finished" in write_report(folder)
    assert [row["status"] for row in table(folder)] == ["crashed", "pending", *["finished"] * 4]
    assert table(folder)[-1]["setting"] == f"'{name}"

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), texts.append
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    assert {name, "<b>no memory"} <= set(texts)
    assert not {"script", "b", "link"} & dict(tags).keys()
    assert [attrs["src"][:22] for tag, attrs in tags if tag == "img"] == ["data:image/png;base64,"] * 9
    markdown = (folder / "report.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"!\[[\w ]+\]\((.*?)\)", markdown)) == sorted(path.name for path in folder.glob("*.png"))
    assert "<script" not in markdown


def test_a_sweep_with_no_result_yet_has_a_report(folder):
    shutil.rmtree(folder / "runs")
    assert "6 of 6 runs are not finished" in write_report(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "sweep.json").unlink(), "no sweep's folder"),
        (lambda folder: (folder / "sweep.json").write_text('{"format_version": 3}'), "format version 3"),
        (lambda folder: (folder / "sweep.json").write_text('{"format_version": 1}'), "is damaged"),
        (lambda folder: result(folder, "dense", 0).with_name("summary.json").unlink(), "seed-0 is incomplete"),
    ],
)
def test_a_folder_that_cannot_be_read(folder, capsys, damage, message):
    damage(folder)
    assert cli.main(["report", str(folder)]) == 2
    assert message in capsys.readouterr().err
