"""How a model reads text: its tokenizer, and the ids around a document."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from moe.config.schema import Config, DataConfig
from moe.data import special_tokens as specials
from moe.data import tokenizer as tokenizing
from moe.data.documents import NEWLINE
from moe.data.special_tokens import SpecialTokens
from moe.errors import UsageError
from moe.hf import hub
from moe.sources.source import RunSource, Source, declared_context, is_trained_run

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """How a model reads text. With neither a tokenizer nor bytes, it reads only token files.

    Attributes:
      stop_tokens: The end token, and any other that the model declares to end a text.
      prompt_prefix: The ids that come before a prompt's own.
      empty_prompt: The id that lm-eval puts for no context, where that is not the one before a document.
      context: The longest sequence that it was made for.
      folder: Where all this was declared.
      tokenizer_name: The file, folder or hub id that was given for a model in memory.
      is_published: No run has padded its vocabulary, so it may draw any id, as in `transformers`.
    """

    tokenizer: "Tokenizer | None" = None
    reads_bytes: bool = False
    special_tokens: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)
    stop_tokens: tuple[int, ...] = ()
    prompt_prefix: tuple[int, ...] = ()
    empty_prompt: int | None = None
    context: int | None = None
    folder: Path | None = None
    tokenizer_name: str | None = None
    is_published: bool = False

    @property
    def reads_text(self) -> bool:
        return self.reads_bytes or self.tokenizer is not None

    @property
    def repetition_penalty(self) -> float:
        return hub.repetition_penalty(self.folder) if self.folder else 1

    def without_stop(self, new: list[int]) -> list[int]:
        """Returns `new` without a last stop token, which the tokenizer may not know to be special."""
        return new[:-1] if new and new[-1] in self.stop_tokens else new

    @property
    def drawable_ids(self) -> int | None:
        """How many ids generation may draw from, or None for all."""
        if self.tokenizer is None:
            return tokenizing.BYTE_IDS
        return None if self.is_published else tokenizing.vocab_size(self.tokenizer)

    def ids(self, text: str) -> list[int]:
        """Returns the ids of the text alone. Special tokens that it spells out, as a chat does, count as such."""
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"The prompt {text!a:.60} is not valid UTF-8.") from error
        if self.tokenizer is None:
            return list(data)
        self.tokenizer.encode_special_tokens = False
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt_ids(self, text: str) -> list[int]:
        ids, prefix = self.ids(text), list(self.prompt_prefix)
        return ids if ids[: len(prefix)] == prefix else prefix + ids  # A chat template spells the start token out.

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """Returns the text that `new` adds to the prompt, with any special tokens in it."""
        if not self.tokenizer:
            return bytes(new).decode(errors="replace")
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=False)
        # After the prompt, since some tokenizers drop the space that begins a text.
        before, whole = decode(prompt), decode(prompt + new)
        return whole[len(before) :] if whole.startswith(before) else decode(new)

    @property
    def before_a_document(self) -> int | None:
        return NEWLINE if self.reads_bytes else self.special_tokens.before


def format_of_source(source: Source, config: Config) -> TextFormat:
    """Returns how a stored model reads text. `config` may name another tokenizer, and other start and end tokens."""
    data, theirs = config.data, source.config.data
    is_run = isinstance(source, RunSource)
    context = source.context(config.model)

    file = source.tokenizer_file
    if data.tokenizer is not None:
        file = None if data.tokenizer == tokenizing.BYTES else tokenizing.find_tokenizer(data.tokenizer)
    has_byte_ids = config.model.vocab_size in (None, tokenizing.BYTE_IDS) and not isinstance(theirs.end_token, int)
    was_bytes = (is_run and (has_byte_ids or theirs.tokenizer == tokenizing.BYTES)) or hub.has_byte_tokenizer(
        source.folder
    )
    if not file and (data.tokenizer == tokenizing.BYTES or was_bytes):
        if {data.start_token, data.end_token} - {specials.AUTO, None}:
            raise UsageError("The model reads bytes, which have no start or end token: a document ends in a newline.")
        return TextFormat(reads_bytes=True, context=context)
    tokenizer = tokenizing.read_tokenizer(file) if file else None

    def declared() -> SpecialTokens:
        if source.tokenizer_file and not tokenizing.are_alike(file, source.tokenizer_file):
            return specials.of_tokenizer(data.tokenizer)  # The source's ids would mean other tokens.
        own = specials.of_folder(source.folder, tokenizer)
        return specials.of_tokenizer(data.tokenizer) if own == SpecialTokens() and data.tokenizer else own

    special_tokens = specials.chosen(data.start_token, data.end_token, declared, tokenizer)
    is_published = source.trained_length is None
    found = TextFormat(
        tokenizer, special_tokens=special_tokens, context=context, folder=source.folder, is_published=is_published
    )
    is_as_published = is_published or (not theirs.rules.marks_documents and bool(hub.lasting_keys(source.folder)))
    return _for_prompts(found, as_published=is_as_published and data.start_token == specials.AUTO)


def _for_prompts(found: TextFormat, *, as_published: bool) -> TextFormat:
    """Adds the tokens that begin a prompt and end a text. For a model `as_published`, its tokenizer decides."""
    tokenizer, folder, (start, end) = found.tokenizer, found.folder, found.special_tokens
    stops = [end, *(specials.declared_ids(folder, "eos", tokenizer) if folder else ())]
    stop_tokens = tuple(dict.fromkeys(id_ for id_ in stops if id_ is not None))
    if not (tokenizer and as_published):
        return dataclasses.replace(found, stop_tokens=stop_tokens, prompt_prefix=() if start is None else (start,))
    named = [id_ for kind in ("bos", "eos") for id_ in specials.named_ids(folder, kind, tokenizer)] if folder else []
    prefix, _ = specials.added_by(tokenizer)
    return dataclasses.replace(
        found, stop_tokens=stop_tokens, prompt_prefix=tuple(prefix), empty_prompt=next(iter(named), None)
    )


def format_of_tokenizer(given: "str | os.PathLike[str] | Tokenizer | None", data: DataConfig) -> TextFormat:
    """Returns how a model in memory reads text. A folder or a hub id also brings its start and end tokens."""
    found = _of_tokenizer(given, data)
    is_trained = found.folder is not None and is_trained_run(found.folder)
    return _for_prompts(found, as_published=not is_trained and data.start_token == specials.AUTO)


def _of_tokenizer(given: "str | os.PathLike[str] | Tokenizer | None", data: DataConfig) -> TextFormat:
    if given is None:
        return TextFormat(special_tokens=specials.chosen(data.start_token, data.end_token, SpecialTokens, None))
    if isinstance(given, str | os.PathLike):
        if (name := os.fspath(given)) == tokenizing.BYTES:
            return TextFormat(reads_bytes=True)
        tokenizer = tokenizing.read_tokenizer(tokenizing.find_tokenizer(name))
        special_tokens = specials.of_tokenizer(name, data.start_token, data.end_token)
        folder = tokenizing.folder_with(name, specials.DECLARING_FILES)
        is_published = bool(hub.lasting_keys(folder)) and not is_trained_run(folder)
        found = TextFormat(tokenizer, special_tokens=special_tokens, context=declared_context(folder), folder=folder)
        return dataclasses.replace(found, tokenizer_name=name, is_published=is_published)
    inner = getattr(given, "backend_tokenizer", given)  # That of `transformers` wraps one.
    if not hasattr(inner, "to_str"):
        raise UsageError(
            "tokenizer must be 'bytes', a tokenizer.json, a model's folder or hub id, or an object of the tokenizers "
            f"or transformers library; got {given!r:.60}."
        )
    tokenizer = tokenizing.parse_tokenizer(inner.to_str(), "tokenizer")

    def stated(key: str) -> list[int]:
        id_ = getattr(given, key, None)
        return [] if id_ is None else [id_]

    def declared() -> SpecialTokens:
        return specials.of_declarations(stated("bos_token_id"), stated("eos_token_id"), tokenizer)

    return TextFormat(tokenizer, special_tokens=specials.chosen(data.start_token, data.end_token, declared, tokenizer))
