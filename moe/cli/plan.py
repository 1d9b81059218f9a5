"""Compile the training step for GPUs that are not there, and say whether it fits."""

import argparse

from moe.cli import shared
from moe.errors import UsageError, warn
from moe.files import writable_path
from moe.runtime import setup
from moe.runtime.chips import CHIPS

USAGE = f"{shared.CONFIG_USAGE} [--chip CHIP] [--devices N] [--hlo FILE]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    shared.add_config(command)
    command.add_argument("--chip", choices=CHIPS, default="h100", help="default: h100")
    command.add_argument("--devices", type=int, default=1, metavar="N", help="default: 1")
    command.add_argument("--hlo", metavar="FILE", help="write the optimized program there")


def run(arguments: argparse.Namespace) -> int:
    given = shared.given_config(arguments)
    from moe.diagnostics.plan import plan
    from moe.training import planning
    from moe.training.planning import resolve_for_a_plan

    setup.keep_off_the_gpus()
    file = arguments.hlo and writable_path("--hlo", arguments.hlo)
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise UsageError(f"--hlo {file} must name a file in a folder that exists.")
    config, open_data = resolve_for_a_plan(given)
    result = plan(config, arguments.chip, arguments.devices, open_data)
    print(result)
    for warning in () if given.train.epochs else planning.warnings_about(config, open_data(config)):
        warn(warning)
    if file:
        try:
            file.write_text(result.hlo, encoding="utf-8")  # In place, so that it may be /dev/stdout.
        except OSError as error:
            raise UsageError(f"Cannot write {file}: {error.strerror}.") from error
    return int(not result.fits)
