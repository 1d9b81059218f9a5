"""The `moe` command."""

import argparse
import contextlib
import importlib.metadata
import io
import json
import platform
import shlex
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from moe import __version__
from moe.diagnostics import doctor, tune
from moe.diagnostics.deviceless import CHIPS
from moe.errors import RunError, Stopped, UsageError, check_counts, collective_advice, first_line, is_out_of_memory
from moe.files import writable_path
from moe.inference import commands as inference
from moe.ops import native
from moe.ops.triton import tiles
from moe.training import compilation_cache, launchers, machine, preflight, processes
from moe.training.build import abstract_model, build_mesh, with_vocabulary
from moe.training.config import Config, describe_keys
from moe.training.config_file import load_config
from moe.training.plan import plan
from moe.training.tuning import tune_kernels


def _config(arguments: argparse.Namespace) -> Config:
    words = arguments.words
    has_file = bool(words) and ("=" not in words[0] or Path(words[0]).is_file())
    config = load_config(words[0] if has_file else None, words[has_file:])
    if config.init_from:
        from moe.training.warm_start import inherit  # Orbax takes seconds to import.

        config = inherit(config)
    return with_vocabulary(config)


def _start(arguments: argparse.Namespace) -> None:
    """Comes first in a command, so that the other processes hear of it if this one then fails."""
    machine.keep_freed_memory()
    processes.connect(arguments.coordinator, arguments.num_processes, arguments.process_id, arguments.cluster)


def _train(arguments: argparse.Namespace) -> int:
    """Train a model, or resume its run."""
    _start(arguments)
    config = _config(arguments)
    if not machine.has_nvidia_gpu():
        native.build.start_building()
    from moe.training.run import train

    with contextlib.nullcontext() if processes.is_leader() else contextlib.redirect_stdout(io.StringIO()):
        train(config)
    return 0


def _eval(arguments: argparse.Namespace) -> int:
    """Measure perplexity, bits per byte and routing of a run or a Hugging Face model, at several capacities."""
    _start(arguments)
    compilation_cache.turn_off_unless_shared()
    return inference.run_eval(arguments)


def _generate(arguments: argparse.Namespace) -> int:
    """Continue prompts with a run or a Hugging Face model."""
    _start(arguments)
    compilation_cache.turn_off_unless_shared()
    return inference.run_generate(arguments)


def _doctor(arguments: argparse.Namespace) -> int:
    """Check every kernel on the devices present, or with a config only those it uses."""
    if arguments.words:
        config = _config(arguments)
        checks = preflight.kernel_checks(config, abstract_model(config.model), build_mesh(config.mesh, jax.devices()))
    else:
        checks = doctor.all_checks()
    versions = (
        f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
    )
    print(f"ragged-moe {__version__}, Python {platform.python_version()}, {', '.join(versions)}")
    print(f"Devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    if warning := machine.idle_gpu_warning():
        print(f"Warning: {warning}")
    if jax.default_backend() == "cpu" and (cause := native.why_missing()):
        print(f"The native kernels are left out, since {cause}.")
    if jax.device_count() == 1:
        print("With one device there is no all-to-all to check.")
    failures = 0
    for result in map(doctor.run_check, checks):
        print(result, flush=True)
        failures += not result.passed
    print(f"{failures} of {len(checks)} checks failed." if failures else f"All {len(checks)} checks passed.")
    return int(failures > 0)


def _plan(arguments: argparse.Namespace) -> int:
    """Compile the training step for GPUs that are not there, and say whether it fits."""
    # Planning must neither need nor occupy a real GPU.
    jax.config.update("jax_platforms", "cpu")
    file = arguments.hlo and writable_path("--hlo", arguments.hlo)
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise UsageError(f"--hlo {file} must name a file in a folder that exists.")
    result = plan(_config(arguments), arguments.chip, arguments.devices)
    print(result)
    if file:
        try:
            file.write_text(result.hlo, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {file}: {error.strerror}.") from error
    return int(not result.fits)


def _tune(arguments: argparse.Namespace) -> int:
    """Time tile sizes for a config's experts on this GPU, and save the best for the kernels to use."""
    check_counts(0, **{"--candidates": arguments.candidates})
    for tuned in tune_kernels(_config(arguments), tune.CANDIDATES[: arguments.candidates]):
        print(tuned, flush=True)
    print(f"Saved in {tiles.tuning_file()}")
    return 0


def _sweep(arguments: argparse.Namespace) -> int:
    """Train every setting of a sweep at every seed, or resume that, and write the report."""
    from moe.study import runner
    from moe.study.folder import SweepFolder
    from moe.study.jobs import plan_jobs
    from moe.study.sweep_file import load_sweep

    # The runs need the GPUs, so this process keeps off them.
    jax.config.update("jax_platforms", "cpu")
    sweep, cards = load_sweep(arguments.file, arguments.words), machine.usable_cards()
    folder = SweepFolder(sweep.run_dir)
    jobs = plan_jobs(sweep, folder, cards)
    mine = runner.shard(jobs, arguments.shard)
    if arguments.dry_run:
        print(runner.listing(mine))
        return 0
    folder.begin(sweep, jobs, shlex.join(["moe", "sweep", arguments.file, *arguments.words]))
    crashes = runner.run(mine, cards)
    _report(argparse.Namespace(run_dir=sweep.run_dir, out=None))
    return int(crashes > 0)


def _report(arguments: argparse.Namespace) -> int:
    """Write results.csv, report.md and report.html for a sweep, from the runs that it has so far."""
    from moe.study.report import write_report

    print(write_report(arguments.run_dir, arguments.out))
    return 0


def _add_process_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("several processes")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens, without authentication")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0")
    group.add_argument("--cluster", choices=launchers.LAUNCHERS, help="take N and I from it, and share out the GPUs")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe", description="Train, compare and check mixture-of-experts models.")
    parser.add_argument("--version", action="version", version=f"ragged-moe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(run: Callable[[argparse.Namespace], int], usage: str) -> argparse.ArgumentParser:
        name = run.__name__.lstrip("_")
        command = commands.add_parser(
            name,
            help=run.__doc__,
            description=run.__doc__,
            usage=f"moe {name} {usage}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=run)
        return command

    def add_with_config(run: Callable[[argparse.Namespace], int], options: str = "") -> argparse.ArgumentParser:
        command = add(run, f"[CONFIG] [key=value ...] {options}")
        command.add_argument("words", nargs="*", metavar="CONFIG key=value", help="a YAML file, and overrides of it")
        command.epilog = "`moe train --help` lists the config keys."
        return command

    keys = (f"  {f'{key}={json.dumps(default)}':<42} {text}" for key, (default, text) in describe_keys().items())
    command = add_with_config(_train, "[--coordinator HOST:PORT ...]")
    command.epilog = "config keys, with their defaults:\n" + "\n".join(keys).replace('"', "")
    _add_process_flags(command)

    command = add(_sweep, "SWEEP [key=value ...] [--dry-run] [--shard I/N]")
    command.add_argument("file", metavar="SWEEP", help="a YAML file of settings and seeds")
    command.add_argument(
        "words", nargs="*", metavar="key=value", help="config keys for every run, or run_dir, seeds and baseline"
    )
    command.add_argument("--dry-run", action="store_true", help="check every config, list the runs and stop")
    command.add_argument("--shard", metavar="I/N", help="take every N-th run; I counts from 0 or from 1")

    command = add(_report, "RUN_DIR [--out FOLDER]")
    command.add_argument("run_dir", metavar="RUN_DIR", help="the folder of a sweep")
    command.add_argument("--out", metavar="FOLDER", help="default: RUN_DIR")

    command = add(_eval, "MODEL DATA ... [key=value ...] [--capacity-factors LIST] [...]")
    inference.add_eval_arguments(command)
    _add_process_flags(command)
    command = add(_generate, "MODEL [--prompt TEXT ...] [key=value ...] [...]")
    inference.add_generate_arguments(command)
    _add_process_flags(command)

    add_with_config(_doctor)
    command = add_with_config(_plan, "[--chip CHIP] [--devices N] [--hlo FILE]")
    command.add_argument("--chip", choices=CHIPS, default="h100", help="default: h100")
    command.add_argument("--devices", type=int, default=1, metavar="N", help="default: 1")
    command.add_argument("--hlo", metavar="FILE", help="write the optimized program there")
    command = add_with_config(_tune, "[--candidates N]")
    command.add_argument(
        "--candidates", type=int, default=len(tune.CANDIDATES), metavar="N", help="sizes to try; default: %(default)s"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 for success, 1 for a failed run or check, 2 for a mistake in the input, 128 + a signal."""
    parser = _parser()
    # Overrides may follow the options, where argparse no longer looks for them.
    arguments, later = parser.parse_known_args(argv)
    if unknown := [word for word in later if word.startswith("-")]:
        parser.error(f"unknown option {unknown[0]}. Config keys are written without dashes, as key=value.")
    if later and "words" not in arguments:
        parser.error(f"moe {arguments.command} does not take {later[0]}.")
    arguments.words = getattr(arguments, "words", []) + later
    machine.quiet_logs()
    try:
        return arguments.run(arguments)
    except Stopped as error:  # By all processes together, so they can part in order.
        print(error, file=sys.stderr)
        return error.exit_code
    except (UsageError, RunError) as error:
        message, code = f"Error: {error}", error.exit_code
    except KeyboardInterrupt:
        resumes = arguments.command in ("train", "sweep")
        message, code = "Interrupted." + " The same command resumes from the last checkpoint." * resumes, 130
    except BaseException as error:
        if is_out_of_memory(error) and "batch_size" in arguments:
            message, code = "Error: Out of memory. Try a lower --batch-size, model.dtype=bfloat16 or mesh.expert.", 1
        elif advice := collective_advice(error):
            message, code = f"Error: {advice}\n{first_line(error)}", 1
        elif jax.distributed.is_initialized():
            message, code = traceback.format_exc(), 1
        else:
            raise
    print(message, file=sys.stderr)
    processes.abandon(code)
    return code
