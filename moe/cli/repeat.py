"""Train a run again, from its copy of your code. That imports the copy."""

import argparse

from moe.cli import shared
from moe.config.loading import check_key_names
from moe.config.overrides import as_changes

USAGE = "RUN run_dir=FOLDER [key=value ...]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help="a run that you trust")
    command.add_argument("words", nargs="*", metavar="key=value", help="the new run_dir, and overrides of its config")
    shared.add_process_flags(command)


def run(arguments: argparse.Namespace) -> int:
    shared.join_processes(arguments)
    check_key_names(changes := as_changes(arguments.words))
    from moe.runtime import setup
    from moe.sources.dataset import remembering
    from moe.training.repeating import Repeat
    from moe.training.resolving import resolve
    from moe.training.trainer import train_resolved

    setup.keep_freed_memory()
    repeat, open_data = Repeat(arguments.run, changes), remembering()
    config = resolve(repeat.config, open_data=open_data)
    shared.use_cache(config.train.compilation_cache)
    train_resolved(config, open_data=open_data, check=repeat.warn_of_differences)
    return 0
