"""Train every setting of a sweep at every seed, or resume that, and write the report."""

import argparse
import shlex
from collections.abc import Sequence

from moe.config.loading import check_key_names
from moe.config.overrides import Changes, as_changes
from moe.config.schema import Config

USAGE = "SWEEP [key=value ...] [--dry-run] [--shard I/N]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="SWEEP", help="a YAML file of settings and seeds")
    command.add_argument(
        "words", nargs="*", metavar="key=value", help="config keys for every run, or sweep keys such as seeds"
    )
    command.add_argument(
        "--dry-run", action="store_true", help="check every config, list the runs with their FLOPs, and stop"
    )
    command.add_argument("--shard", metavar="I/N", help="take every N-th run; I counts from 0 or from 1")


def given_changes(words: Sequence[str]) -> Changes:
    changes = as_changes(words)
    check_key_names([(key, value) for key, value in changes if key.partition(".")[0] in Config.model_fields])
    return changes


def run(arguments: argparse.Namespace) -> int:
    changes = given_changes(arguments.words)
    from moe.study import runner
    from moe.study.jobs import plan_again, plan_here
    from moe.study.sweeping import run_plan

    plan = plan_here(arguments.file, changes)
    if arguments.dry_run:
        print(runner.listing(runner.shard(plan.jobs, arguments.shard), plan.trunk_flops))
        return 0
    command = shlex.join(["moe", "sweep", arguments.file, *arguments.words])
    return int(run_plan(plan, command, plan_again, arguments.shard) > 0)
