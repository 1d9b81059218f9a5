"""`moe.generate`: from text, chats or token ids to their continuations."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, cast

import jax

from moe.config.overrides import Overrides
from moe.data import readers
from moe.data.conversations import Conversation, Message, checked_messages
from moe.data.data_file import DataFile
from moe.data.readers import Reader
from moe.doctor.verification import verify_kernels
from moe.errors import UsageError, check_counts, warn
from moe.files import open_file, read_text
from moe.layers.finding import moe_layers
from moe.model import interface
from moe.model.generation import Prompt, Sampling, checked_ids, continuations, for_decoding
from moe.model.interface import Model
from moe.routing.capacity import Capacity
from moe.sources.opening import OpenedModel, PathLike, open_model

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_GROUP_LENGTH = 1 << 22
MAX_PROMPT_BYTES = 256 << 20

Given = str | Sequence[Message] | Sequence[int]
Asked = Given | Conversation  # That of a file may have tools and options.


class Completion(TypedDict):
    prompt: Asked
    completion: str | list[int]
    tokens: list[int]
    log_probs: list[float]


class Options(NamedTuple):
    """The options of `generate`, which describes them."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int
    batch_size: int
    capacity_factor: Capacity
    group_length: int | None
    stop_tokens: Collection[int] | None = None
    vocab_size: int | None = None


def generate(
    model: PathLike | Model,
    prompts: Sequence[Given],
    *,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop_tokens: Collection[int] | None = None,
    vocab_size: int | None = None,
    seed: int = 0,
    batch_size: int = 16,
    capacity_factor: Capacity = None,
    group_length: int | None = None,
    log_probs: bool = False,
    tokenizer: "PathLike | Tokenizer | None" = None,
    overrides: Overrides = None,
    allow_import: bool = False,
) -> list[Any]:
    """Continues each prompt, and returns the continuations in order.

    A prompt's draws follow from `seed` and its index, whatever the batch size and the mesh.

    Args:
      model: As in `evaluate`, and so are `tokenizer`, `overrides` and `allow_import`.
      prompts: Each is a text, a chat as a list of messages, or a list of token ids.
      temperature: 0 always takes the likeliest token.
      top_p: Nucleus sampling: draws among the likeliest tokens that add up to this probability, after `top_k`.
      repetition_penalty: Lowers the logits of the tokens in the prompt and the continuation, as `transformers` does.
        By default the model's own.
      stop_tokens: A continuation ends with the first of these. By default those that the model declares.
      vocab_size: Only ids below this are drawn. For a run, the default is the size of its tokenizer.
      batch_size: Prompts at a time, rounded up to a multiple of the devices that split the batch.
      capacity_factor: A factor, or a list by MoE layer. It needs a causal drop rule. `None` is dropless.
      group_length: With a capacity, how many tokens of a sequence share the slots, as in a forward pass that long.
        The tokens after them begin a new group. By default the length that the model was trained at.
      log_probs: Returns a dictionary for each prompt, with the `completion`, its `tokens` and their `log_probs`. Those
        are the model's own, before any penalty, temperature or cut.

    Returns:
      For a text or a chat, the new text. For ids, the new ids with any stop token.

    Example:
      (text,) = moe.generate("runs/tiny", ["Fellow citizens"], max_new_tokens=8, temperature=0)
    """
    opened = open_model(model, tokenizer, overrides, allow_import=allow_import)
    sampling = temperature, top_k, top_p, repetition_penalty, seed
    options = Options(max_new_tokens, *sampling, batch_size, capacity_factor, group_length, stop_tokens, vocab_size)
    results = complete(opened, prompts, options)
    return results if log_probs else [result["completion"] for result in results]


def _is_chat(prompt: Asked) -> bool:
    if isinstance(prompt, Conversation):
        return True
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _encoded(opened: OpenedModel, prompt: Asked, index: int) -> Sequence[int]:
    if not isinstance(prompt, str) and not _is_chat(prompt):
        return cast(Sequence[int], prompt)
    opened.check_reads_text()
    if isinstance(prompt, Conversation):
        return opened.chat_format.prompt(prompt)
    if not isinstance(prompt, str):
        return opened.chat_format.prompt(Conversation(checked_messages(prompt, f"Prompt {index}")))
    if ids := opened.text.prompt_ids(prompt):
        return ids
    if opened.text.before_a_document is None:
        raise UsageError(f"{opened.name} has no start token, so it needs a prompt that is not empty.")
    return [opened.text.before_a_document]


def _group_length(opened: OpenedModel, options: Options) -> int:
    if opened.capacity_override:
        raise UsageError(f"{opened.capacity_override} does not apply to generation. Give a capacity factor of its own.")
    if options.capacity_factor is None:
        if options.group_length is not None:
            raise UsageError("group_length needs a capacity_factor. Without one, generation is dropless.")
        return 1
    if (length := opened.trained_length if options.group_length is None else options.group_length) is None:
        raise UsageError("capacity_factor needs group_length, the number of tokens that share the slots.")
    check_counts(group_length=length)
    if length > MAX_GROUP_LENGTH:
        raise UsageError(f"group_length must be at most {MAX_GROUP_LENGTH:,}.")
    return length


def _sampling(opened: OpenedModel, options: Options, ids_in_all: int) -> Sampling:
    text, penalty = opened.text, options.repetition_penalty
    check_counts(0, seed=options.seed)
    if options.seed >= 2**32:
        raise UsageError("seed must be below 2**32.")
    own_size = (text.reads_text and text.drawable_ids) or ids_in_all
    size = own_size if options.vocab_size is None else options.vocab_size
    penalty = text.repetition_penalty if penalty is None else penalty
    return Sampling.checked(options.temperature, options.top_k, options.top_p, size, penalty)


def _decoder(opened: OpenedModel, capacity: Capacity) -> Model:
    model = opened.load()
    # The caller can set the capacity of a model in memory, and is asked to.
    layers = moe_layers(model) if opened.source and capacity is None else []
    if factor := next(filter(None, (layer.eval_capacity_factor for layer in layers)), None):
        warn(f"Generation is dropless by default, so model.moe.eval_capacity_factor={factor} does not apply.")
    for layer in layers:
        layer.eval_capacity_factor = None
    return for_decoding(model, capacity)


def complete(
    opened: OpenedModel, prompts: Sequence[Asked], options: Options, on_text: Callable[[str], None] | None = None
) -> list[Completion]:
    """Continues each prompt. After each token, `on_text` gets that prompt's new text so far."""
    if isinstance(prompts, str) or _is_chat(prompts):  # type: ignore[arg-type]
        raise UsageError("prompts must be a list of texts, chats or lists of ids. Put a single one in a list.")
    prompts = list(prompts)
    check_counts(max_new_tokens=options.max_new_tokens, batch_size=options.batch_size)
    text, group_length = opened.text, _group_length(opened, options)
    with jax.set_mesh(opened.mesh):
        ids_in_all = interface.vocab_size(opened.abstract)
    sampling = _sampling(opened, options, ids_in_all)
    encoded = checked_ids([_encoded(opened, prompt, index) for index, prompt in enumerate(prompts)], ids_in_all)
    needed = max(map(len, encoded), default=0) + options.max_new_tokens
    if text.context and needed > text.context:
        warn(f"The text may reach {needed:,} tokens, and the model was trained on {text.context:,}.")

    @functools.cache
    def stops(index: int) -> list[int]:
        if options.stop_tokens is not None:
            return [int(token) for token in options.stop_tokens]
        return [*text.stop_tokens, *(opened.chat_format.end_tokens if _is_chat(prompts[index]) else ())]

    def shown(index: int, new: list[int]) -> str:
        return text.continuation(encoded[index].tolist(), new[:-1] if new[-1] in stops(index) else new)

    def is_complete(index: int, new: list[int]) -> bool:
        if on_text is not None:
            on_text(shown(index, new))
        return new[-1] in stops(index)

    with jax.set_mesh(opened.mesh):
        model = _decoder(opened, options.capacity_factor)
        verify_kernels(model)
        checked = [
            Prompt(ids, group_length, functools.partial(is_complete, index)) for index, ids in enumerate(encoded)
        ]
        done = dict(continuations(model, checked, options.max_new_tokens, sampling, options.seed, options.batch_size))
    return [
        Completion(
            prompt=given,
            completion=shown(index, done[index].tokens)
            if isinstance(given, str) or _is_chat(given)
            else done[index].tokens,
            tokens=done[index].tokens,
            log_probs=done[index].log_probs,
        )
        for index, given in enumerate(prompts)
    ]


def _before_the_answer(chat: Conversation, path: Path) -> Conversation:
    messages = list(chat.messages)
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise UsageError(f"{path} has a chat without a prompt.")
    return chat._replace(messages=messages)


def read_prompts(path: Path, column: str) -> list[str | Conversation]:
    """Returns the records of a file that has records, or else each line that is not blank."""
    reader = Reader(column)
    prompts: list[str | Conversation]
    if reader.kind(path.name) not in (readers.TEXT, readers.TOKENS):
        with open_file(path) as file:
            source = DataFile.local(path)
            if source.size > MAX_PROMPT_BYTES:
                raise UsageError(f"{path} is larger than the limit of {MAX_PROMPT_BYTES:,} bytes.")
            found = list(reader.records(file, source))
        if None in found:  # Skipping it would shift every later completion.
            raise UsageError(f"{path}: record {found.index(None) + 1} has no prompt in {column!r}.")
        prompts = [own if isinstance(own, str) else _before_the_answer(own, path) for own in found if own is not None]
    else:
        prompts = [line for line in read_text(path, MAX_PROMPT_BYTES).split("\n") if line.strip()]
    if not prompts:
        raise UsageError(f"{path} holds no prompt.")
    return prompts
