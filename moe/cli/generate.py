"""Continue prompts with a run or a Hugging Face model."""

import argparse
import json
from pathlib import Path

from moe.cli import shared
from moe.config.loading import check_key_names
from moe.config.overrides import as_changes
from moe.data.conversations import Conversation, checked_messages
from moe.errors import UsageError
from moe.files import printable
from moe.runtime import setup

USAGE = "MODEL [--prompt TEXT ...] [key=value ...] [...]"

_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty", "seed")
_OPTIONS = (*_SAMPLING, "max_new_tokens", "batch_size", "group_length")


class _Stream:
    """Prints a text that grows."""

    def __init__(self, opening: str) -> None:
        self._opening = opening
        self._shown = ""

    def show(self, text: str) -> None:
        # Half a character decodes to a replacement, until its other half comes.
        self._print(printable(self._opening + text.rstrip("\ufffd")))

    def finish(self, text: str) -> None:
        self._print(printable(self._opening + text) + "\n")

    def _print(self, whole: str) -> None:
        print(whole[len(self._shown) :], end="", flush=True)
        self._shown = max(self._shown, whole, key=len)


def add_arguments(command: argparse.ArgumentParser) -> None:
    shared.add_model(command, words="key=value", about="overrides of the model's config", batch_size=16)
    command.add_argument("--json", action="store_true", help="print JSON")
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


def _as_question(text: str) -> Conversation:
    return Conversation(checked_messages([{"role": "user", "content": text}], "The prompt"))


def _after_system(system: str | None, chat: Conversation) -> Conversation:
    if system is None:
        return chat
    first = checked_messages([{"role": "system", "content": system}], "--system")
    return chat._replace(messages=[*first, *chat.messages], is_plain=False)


def run(arguments: argparse.Namespace) -> int:
    shared.join_processes(arguments)
    if stray := [word for word in arguments.words if "=" not in word]:
        raise UsageError(f"{stray[0]!r} is no key=value. Give a prompt as --prompt TEXT.")
    check_key_names(as_changes(arguments.words))
    if arguments.system is not None and not arguments.chat:
        raise UsageError("--system needs --chat.")
    from moe.evaluation import generating
    from moe.runtime import processes
    from moe.sources.opening import open_model

    setup.keep_freed_memory()
    shared.use_cache()
    factor = shared.capacity_factor("--capacity-factor", arguments.capacity_factor, "a number or none")
    options = generating.Options(**{name: getattr(arguments, name) for name in _OPTIONS}, capacity_factor=factor)
    model = open_model(arguments.model, overrides=arguments.words, allow_import=arguments.allow_import)
    if model.capacity_override:
        raise UsageError(
            f"{model.capacity_override} does not apply to generation. Give --capacity-factor in its place."
        )
    if factor is not None and options.group_length is None and model.trained_length is None:
        raise UsageError("--capacity-factor needs --group-length, the number of tokens that share the slots.")
    given: list[str | Conversation] = list(arguments.prompt)
    if arguments.prompts:
        given += generating.read_prompts(arguments.prompts.expanduser(), model.config.data.column)
    given = given or [""]
    asked = [_as_question(own) if arguments.chat and isinstance(own, str) else own for own in given]
    openings = [own if isinstance(own, str) else "".join(f"{m['content']}\n" for m in own.messages) for own in asked]
    prompts = [own if isinstance(own, str) else _after_system(arguments.system, own) for own in asked]

    stream = _Stream(openings[0]) if len(prompts) == 1 and not arguments.json and processes.is_leader() else None
    results = generating.complete(model, prompts, options, stream.show if stream else None)
    if arguments.json:
        shown = (own if isinstance(own, str) else own.messages for own in given)
        lines = (json.dumps(result | {"prompt": own}) for own, result in zip(shown, results, strict=True))
        processes.say("\n".join(lines))
    elif stream:
        stream.finish(str(results[0]["completion"]))
    else:
        texts = (f"{opening}{result['completion']}" for opening, result in zip(openings, results, strict=True))
        processes.say("\n---\n".join(map(printable, texts)))
    return 0
