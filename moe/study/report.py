"""Puts a report together, and writes its files."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import filelock

from moe.buckets.mirror import address
from moe.errors import UsageError
from moe.files import is_url, printable, read_json, writable_path, write_json, write_text
from moe.study import comparing, ladder_report
from moe.study.document import Block, Contents, Heading, Picture, Table, to_csv, to_html, to_latex, to_markdown
from moe.study.ladder import Ladder
from moe.study.study_report import study_blocks
from moe.study.verdicts import capacity_advice, findings

_REPORTS = Path("reports")
_WRITTEN = ".report.json"  # Lists the files of the last report in a folder.
_OURS = re.compile(r"(size_\d+/)?\w+\.(png|pdf|svg|tex|csv)")


def _under_size(block: Block, number: int) -> Block:
    if isinstance(block, Picture | Table) and block.name:
        return block._replace(name=f"size_{number}/{block.name}")
    return block._replace(level=block.level + 1) if isinstance(block, Heading) else block


def _findings(ladder: Ladder) -> list[str]:
    own = ladder_report.findings(ladder) if ladder.has_sizes else findings(ladder.studies[None])
    return [*own, *ladder_report.tuning_findings(ladder), *ladder.notes]


def _blocks(ladder: Ladder) -> list[Block]:
    blocks: list[Block] = [Heading(f"Report: {ladder.name}", 1), *_findings(ladder), Contents()]
    if ladder.has_sizes:
        blocks += ladder_report.scaling_blocks(ladder)
    blocks += ladder_report.tuning_blocks(ladder)
    for number, (size, study) in enumerate(ladder.studies.items(), 1):
        own = study_blocks(study, {name: ladder.undecided[name, size] for name in study.configs})
        if size is not None:
            heading = Heading(f"Size: {size}", folded=True)
            own = [heading, *findings(study), *(_under_size(block, number) for block in own)]
        blocks += own
    return blocks


def _files(ladder: Ladder, formats: Collection[str]) -> Iterator[tuple[str, str | bytes]]:
    """Yields the name and the content of each file."""
    blocks = _blocks(ladder)
    for block in blocks:
        if isinstance(block, Picture):
            suffixes = ["png", *(suffix for suffix in ("pdf", "svg") if suffix in formats)]
            yield from ((f"{block.name}.{suffix}", block.as_file(suffix)) for suffix in suffixes)
        elif isinstance(block, Table) and block.name and "tex" in formats:
            yield f"{block.name}.tex", to_latex(block)
    yield "results.csv", to_csv(ladder.table())
    if ladder.has_sizes:
        yield "scaling.csv", to_csv(ladder_report.scaling_table(ladder))
    yield "report.md", to_markdown(blocks)
    yield "report.html", to_html(ladder.name, blocks)


def _write(ladder: Ladder, out: Path, formats: Collection[str]) -> None:
    """Replaces the folder's last report. Its formats are kept, so that no plot or table in it is out of date."""
    last = read_json(out / _WRITTEN) if (out / _WRITTEN).exists() else {}
    formats = sorted({*formats, *last.get("formats", ())})
    files = dict(_files(ladder, formats))
    before = set(last.get("files", ["scaling.csv"] * comparing.is_sweep(out)))  # A sweep may have had sizes before.
    for name in sorted(files.keys() - before):
        if name.endswith(tuple(formats)) and (out / name).exists():  # A paper may have a cost.tex of its own.
            raise UsageError(
                f"{out / name} is from no report, and would be overwritten. Move it, or give another --out."
            )
    for name in filter(_OURS.fullmatch, before - files.keys()):
        (out / name).unlink(missing_ok=True)
    write_json(out / _WRITTEN, {"formats": formats, "files": list(files)})
    for name, content in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            write_text(out / name, content)
        else:
            (out / name).write_bytes(content)


def _destination(folders: Sequence[Path], out: str | Path | None, *, is_remote: bool) -> Path:
    """Returns where the report goes. A sweep's folder is only for the report on that sweep alone."""
    first = folders[0]
    is_alone = comparing.is_sweep(first) and all(first.samefile(folder) for folder in folders)
    if out is None:
        name = re.sub(r"[^\w.]+", "-", comparing.title(folders))[:60]
        return first if is_alone and not is_remote else _REPORTS / name
    path = writable_path("--out", out)
    if comparing.is_sweep(path) and not (is_alone and path.samefile(first)):
        raise UsageError(f"--out: {path} is a sweep's folder, whose own report this would replace. Choose another.")
    return path


def write_report(*places: str | Path, out: str | Path | None = None, formats: Sequence[str] = ()) -> str:
    """Writes the CSV files, `report.md` with its plots, and `report.html`. Returns the findings.

    Args:
      places: The folders of runs and sweeps.
      formats: Any of pdf and svg, for the plots, and tex, for the tables.
    """
    folders = [folder for place in places for folder in comparing.find(place)]
    path = _destination(folders, out, is_remote=any(is_url(str(place)) for place in places))
    try:
        # In a sweep's folder, read under the lock, so that the shard which ends last reports every run.
        with filelock.FileLock(path / ".report.lock") if comparing.is_sweep(path) else contextlib.nullcontext():
            ladder = comparing.read_folders(folders)
            path.mkdir(parents=True, exist_ok=True)
            _write(ladder, path, formats)
    except OSError as error:
        raise UsageError(f"Cannot write the report to {path}: {error.strerror}.") from error
    more = ladder_report.details(ladder) if ladder.has_sizes else capacity_advice(ladder.studies[None])
    return printable("\n".join([*_findings(ladder), *more, f"The report is {address(path / 'report.html')}"]))
