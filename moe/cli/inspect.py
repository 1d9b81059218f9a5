"""Write a page that shows which experts a model's tokens go to, and which are dropped."""

import argparse

from moe.cli import shared
from moe.errors import UsageError
from moe.files import writable_path
from moe.runtime import setup

USAGE = "MODEL [DATA ...] [key=value ...] [--capacity-factor F] [--out FILE] [...]"


def add_arguments(command: argparse.ArgumentParser) -> None:
    about = "files, folders or patterns, by default a run's held-out text; and overrides of the model's config"
    shared.add_model(command, words="DATA key=value", about=about, batch_size=8)
    command.add_argument(
        "--capacity-factor", metavar="F", help="a number or none; default: the factor it was trained at"
    )
    command.add_argument("--seq-len", type=int, metavar="N", help="default: a run's own, or else up to 2048")
    command.add_argument("--out", default="routing.html", metavar="FILE", help="default: %(default)s")
    shared.add_process_flags(command)


def run(arguments: argparse.Namespace) -> int:
    shared.join_processes(arguments)
    data, overrides = shared.data_and_overrides(arguments.words)
    out = writable_path("--out", arguments.out)
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir() or out.is_dir():
        raise UsageError(f"--out {out} must be an .html file in a folder that exists.")
    from moe.inspection.inspecting import inspect
    from moe.runtime import processes

    setup.keep_freed_memory()
    shared.use_cache()
    word = arguments.capacity_factor
    found = inspect(
        arguments.model,
        data or None,
        capacity_factor="own"
        if word is None
        else shared.capacity_factor("--capacity-factor", word, "a number or none"),
        seq_len=arguments.seq_len,
        batch_size=arguments.batch_size,
        overrides=overrides,
        allow_import=arguments.allow_import,
    )
    if processes.is_leader():
        found.save(out)
    processes.say(f"Routed {found.seen.sum():,} tokens. The page is {out}")
    return 0
