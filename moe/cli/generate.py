"""Continue prompts with a run or a Hugging Face model."""

import argparse
import json
from pathlib import Path

from moe.cli import shared
from moe.config.loading import check_key_names
from moe.config.overrides import as_changes
from moe.errors import UsageError
from moe.files import printable
from moe.runtime import setup

USAGE = "MODEL [--prompt TEXT ...] [key=value ...] [...]"

_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")
_OPTIONS = (*_SAMPLING, "max_new_tokens", "batch_size", "group_length", "chat", "system")


def add_arguments(command: argparse.ArgumentParser) -> None:
    shared.add_model(command, words="key=value", about="overrides of the model's config", batch_size=16)
    command.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    command.add_argument("--prompts", type=Path, metavar="FILE", help="a prompt per line, or per JSON Lines record")
    command.add_argument("--chat", action="store_true", help="each prompt is a user's message in the chat template")
    command.add_argument("--system", metavar="TEXT", help="with --chat, the system message")
    command.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="default: %(default)s")
    command.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy; default: 1")
    command.add_argument("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens")
    command.add_argument("--top-p", type=float, metavar="P", help="draw among the likeliest that add up to P")
    command.add_argument("--repetition-penalty", type=float, metavar="R", help="1 is none; default: the model's own")
    command.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    command.add_argument("--capacity-factor", default="none", metavar="F", help="default: none, which is dropless")
    command.add_argument("--group-length", type=int, metavar="N", help="tokens that share slots; default: a run's own")
    shared.add_process_flags(command)


def run(arguments: argparse.Namespace) -> int:
    shared.join_processes(arguments)
    if stray := [word for word in arguments.words if "=" not in word]:
        raise UsageError(f"{stray[0]!r} is no key=value. Give a prompt as --prompt TEXT.")
    check_key_names(as_changes(arguments.words))
    from moe.evaluation import completion
    from moe.runtime import processes
    from moe.sources.named import NamedModel

    setup.keep_freed_memory()
    shared.use_cache()
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    options["capacity_factor"] = shared.capacity_factor(
        "--capacity-factor", arguments.capacity_factor, "a number or none"
    )
    model = NamedModel(arguments.model, arguments.words, allow_import=arguments.allow_import)
    prompts = list(arguments.prompt)
    if arguments.prompts:
        prompts += completion.read_prompts(arguments.prompts.expanduser(), model.config.data.column)
    results = completion.complete(model, prompts or [""], **options)
    if arguments.json:
        processes.say("\n".join(map(json.dumps, results)))
    else:
        between = "\n" if arguments.chat else ""
        processes.say(
            "\n---\n".join(printable(result["prompt"] + between + result["completion"]) for result in results)
        )
    return 0
