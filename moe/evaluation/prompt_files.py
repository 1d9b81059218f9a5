"""The prompts in a file."""

from pathlib import Path

from moe.data import kinds, readers
from moe.data.conversations import Conversation
from moe.data.kinds import Reading
from moe.data.places import DataFile
from moe.errors import UsageError
from moe.files import open_file, read_text

MAX_PROMPT_BYTES = 256 << 20


def _before_the_answer(chat: Conversation, path: Path) -> Conversation:
    messages = list(chat.messages)
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise UsageError(f"{path} has a chat without a prompt.")
    return chat._replace(messages=messages)


def read_prompts(path: Path, column: str) -> list[str | Conversation]:
    """The records of a file that has records, or else each line that is not blank."""
    reading = Reading(column)
    prompts: list[str | Conversation]
    if reading.kind(path.name) not in (kinds.TEXT, kinds.TOKENS):
        with open_file(path) as file:
            source = DataFile.local(path)
            if source.size > MAX_PROMPT_BYTES:
                raise UsageError(f"{path} is larger than the limit of {MAX_PROMPT_BYTES:,} bytes.")
            found = list(readers.records(file, source, reading))
        if None in found:  # Skipping it would shift every later completion.
            raise UsageError(f"{path}: record {found.index(None) + 1} has no prompt in {column!r}.")
        prompts = [own if isinstance(own, str) else _before_the_answer(own, path) for own in found if own is not None]
    else:
        prompts = [line for line in read_text(path, MAX_PROMPT_BYTES).split("\n") if line.strip()]
    if not prompts:
        raise UsageError(f"{path} holds no prompt.")
    return prompts
