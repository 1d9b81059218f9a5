"""Compare runs and sweeps as they stand, or look at one run: writes report.html, report.md and results.csv."""

import argparse

USAGE = "RUN_DIR ... [--out FOLDER] [--pdf] [--svg] [--latex]"
_FORMATS = {
    "--pdf": ("pdf", "also write each plot as PDF"),
    "--svg": ("svg", "also write each plot as SVG"),
    "--latex": ("tex", "also write each table as LaTeX"),
}


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "words", metavar="RUN_DIR", nargs="+", help="a run, a sweep, or a folder of them. The first gives the baseline"
    )
    command.add_argument(
        "--out", metavar="FOLDER", help="default: a single sweep's own folder, or else one in reports/"
    )
    for flag, (suffix, text) in _FORMATS.items():
        command.add_argument(flag, dest="formats", action="append_const", const=suffix, default=[], help=text)


def run(arguments: argparse.Namespace) -> int:
    from moe.study.report import write_report

    print(write_report(*arguments.words, out=arguments.out, formats=arguments.formats))
    return 0
