"""Continuing prompts that are text: `moe generate`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import jax

from moe.data import kinds, readers
from moe.data.kinds import Reading
from moe.data.places import DataFile
from moe.errors import UsageError, warn
from moe.evaluation.generating import generate
from moe.files import open_file, read_text
from moe.layers.finding import moe_layers
from moe.sources.chat import ChatTemplate
from moe.sources.named import NamedModel
from moe.sources.text import TextFormat

MAX_PROMPT_BYTES = 256 << 20


class Completion(TypedDict):
    prompt: str
    completion: str
    tokens: list[int]


def read_prompts(path: Path, column: str) -> list[str]:
    """The records of a file that has records, or else each line that is not blank."""
    reading = Reading(column)
    if reading.kind(path.name) not in (kinds.TEXT, kinds.TOKENS):
        with open_file(path) as file:
            source = DataFile.local(path)
            if source.size > MAX_PROMPT_BYTES:
                raise UsageError(f"{path} is larger than the limit of {MAX_PROMPT_BYTES:,} bytes.")
            found = list(readers.records(file, source, reading))
        if None in found:  # Skipping it would shift every later completion.
            raise UsageError(f"{path}: record {found.index(None) + 1} has no prompt in {column!r}.")
        prompts = [prompt for prompt in found if prompt is not None]
    else:
        prompts = [line for line in read_text(path, MAX_PROMPT_BYTES).split("\n") if line.strip()]
    if not prompts:
        raise UsageError(f"{path} holds no prompt.")
    return prompts


def _encode(named: NamedModel, prompt: str, template: ChatTemplate | None, system: str | None) -> list[int]:
    text = named.text
    if template is None:
        ids = text.prompt_ids(prompt)
    else:
        before = [] if system is None else [{"role": "system", "content": system}]
        ids = text.ids(template.render([*before, {"role": "user", "content": prompt}]))
    if ids:
        return ids
    if text.before_a_document is None:
        raise UsageError(f"{named.name} has no start token, so it needs a prompt that is not empty.")
    return [text.before_a_document]


def _decode(text: TextFormat, prompt: list[int], new: list[int]) -> str:
    """With its markers, but for the one that stopped it."""
    if not text.tokenizer:
        return bytes(new).decode(errors="replace")
    new = text.without_stop(new)
    decode = functools.partial(text.tokenizer.decode, skip_special_tokens=False)
    # After the prompt, since some tokenizers drop the space that begins a text.
    before, whole = decode(prompt), decode(prompt + new)
    return whole[len(before) :] if whole.startswith(before) else decode(new)


def _group_length(named: NamedModel, given: int | None) -> int:
    if (length := named.trained_length if given is None else given) is None:
        raise UsageError("--capacity-factor needs --group-length, the number of tokens that share the slots.")
    return length


def complete(
    named: NamedModel, prompts: Sequence[str], *, max_new_tokens: int, chat: bool, system: str | None, **options: Any
) -> list[Completion]:
    """With `chat`, each prompt is a user's message, after any `system` one. `options` are those of `generate`."""
    named.check_reads_text()
    if system is not None and not chat:
        raise UsageError("--system needs --chat.")
    if named.capacity_override:
        raise UsageError(
            f"{named.capacity_override} does not apply to generation. Give --capacity-factor in its place."
        )
    text = named.text
    if options.get("repetition_penalty") is None:
        options["repetition_penalty"] = text.repetition_penalty
    template = ChatTemplate(named.folder, named.name) if chat else None
    encoded = [_encode(named, prompt, template, system) for prompt in prompts]
    needed = max(map(len, encoded)) + max_new_tokens
    if text.context and needed > text.context:
        warn(f"The text may reach {needed:,} tokens, and the model was trained on {text.context:,}.")
    if options.get("capacity_factor") is not None:
        options["group_length"] = _group_length(named, options.get("group_length"))
    elif (moe := named.config.model.moe) and moe.eval_capacity_factor:
        warn(
            f"Generation is dropless without --capacity-factor, so model.moe.eval_capacity_factor="
            f"{moe.eval_capacity_factor} does not apply."
        )
    with jax.set_mesh(named.mesh):
        model = named.open()
        for layer in moe_layers(model):
            layer.eval_capacity_factor = None
        results = generate(
            model,
            encoded,
            max_new_tokens=max_new_tokens,
            stop_tokens=text.stop_tokens,
            vocab_size=text.drawable_ids,
            **options,
        )
    return [
        Completion(prompt=prompt, completion=_decode(text, ids, new), tokens=new)
        for prompt, ids, new in zip(prompts, encoded, results, strict=True)
    ]
