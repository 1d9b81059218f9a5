"""Train a model, or resume its run."""

import argparse
import json

from moe.cli import shared
from moe.config.schema import Config, describe_keys
from moe.runtime import hardware, setup

USAGE = f"{shared.CONFIG_USAGE} [--coordinator HOST:PORT ...]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    shared.add_config(command)
    shared.add_process_flags(command)
    lines = ["config keys, with their defaults:"]
    for key, (default, description) in describe_keys().items():
        setting = f"{key}={json.dumps(default)}".replace('"', "")
        lines.append(f"  {setting:<42} {description}")
    command.epilog = "\n".join(lines)


def run(arguments: argparse.Namespace) -> int:
    shared.join_processes(arguments)
    train(shared.given_config(arguments))
    return 0


def train(given: Config) -> None:
    from moe.ops import native

    if not hardware.has_nvidia_gpu():
        native.build.start_building()
    from moe.sources.dataset import remembering
    from moe.training.resolving import resolve
    from moe.training.trainer import train_resolved

    setup.keep_freed_memory()
    open_data = remembering()
    config = resolve(given, open_data=open_data)
    shared.use_cache(config.train.compilation_cache)
    train_resolved(config, open_data=open_data)
