"""The model that a command names, with its mesh and its tokenizer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from moe.data import tokenizer as tokenizing
from moe.errors import UsageError
from moe.hf import hub
from moe.model import weights
from moe.model.transformer import Transformer
from moe.training import build, config_file
from moe.training.kernels import chosen_kernels
from moe.training.opening import open_run
from moe.training.origin import RunOrigin, find_origin, tokenizer_of

KEYS = ("mesh.", "model.", "data.column", "data.tokenizer")
_NEWLINE = 10


class Subject:
    """`overrides` change keys of the model's own config. Making it reads no weights."""

    def __init__(self, name: str, overrides: Sequence[str], *, allow_import: bool) -> None:
        changes = [config_file.parse_override(override) for override in overrides]
        for key, _ in changes:
            if not key.startswith(KEYS):
                raise UsageError(
                    f"{key} does not apply here. These do: {', '.join(k + '*' * (k[-1] == '.') for k in KEYS)}."
                )
        self.name, self.origin = name, find_origin(name)
        own = self.origin.config.model_dump(exclude={"mesh", "data"})
        self.config = config_file.to_config(config_file.with_keys(own, changes))
        if (parts := build.imported_parts(self.origin.config.model)) and not allow_import:
            raise UsageError(
                f"{name} names code to import: {min(parts.values())}. If you trust it, add --allow-import."
            )
        self.mesh: Mesh = build.build_mesh(self.config.mesh, jax.devices())

        named, self.is_run = self.config.data.tokenizer, isinstance(self.origin, RunOrigin)
        file = tokenizer_of(self.origin) if named is None else None
        file = file if named in (None, tokenizing.BYTES) else tokenizing.find_tokenizer(str(named))
        self.tokenizer: Any = file and tokenizing.read_tokenizer(file)
        is_small = self.config.model.vocab_size in (None, tokenizing.BYTE_IDS)
        was_bytes = self.is_run and (is_small or self.origin.config.data.tokenizer == tokenizing.BYTES)
        self.reads_bytes = not file and (named == tokenizing.BYTES or was_bytes)

    @property
    def is_pretrained(self) -> bool:
        """Imported, or trained on from a model that was."""
        return not self.is_run or bool(hub.lasting_keys(self.origin.folder))

    @property
    def context(self) -> int | None:
        """The longest sequence that it was made for."""
        length = hub.lasting_keys(self.origin.folder).get("max_position_embeddings")
        return length if isinstance(length, int) else self.config.train.seq_len if self.is_run else None

    def check_reads_text(self) -> None:
        if not self.tokenizer and not self.reads_bytes:
            raise UsageError(
                f"{self.name} has no tokenizer.json. Name one with data.tokenizer=FILE, a hub id or bytes."
            )

    @property
    def end_tokens(self) -> list[int]:
        own = tokenizing.end_token(self.tokenizer) if self.tokenizer else None
        return hub.token_ids(self.origin.folder, "eos_token_id") or ([] if own is None else [own])

    @property
    def start_token(self) -> int | None:
        """What comes before a document's first token."""
        if self.reads_bytes:
            return _NEWLINE
        known = hub.token_ids(self.origin.folder, "bos_token_id") + self.end_tokens
        return next((id_ for id_ in known if 0 <= id_ < (self.config.model.vocab_size or 0)), None)

    def open(self) -> Transformer:
        """Under `mesh`. Imported weights take the type of the activations."""
        if isinstance(self.origin, RunOrigin):
            model = open_run(self.origin.run, self.config, self.origin.step, allow_import=True)
        else:
            # Refuses those that cannot run here.
            chosen_kernels(self.config, build.abstract_model(self.config.model), jax.default_backend())
            make_model = build.model_factory(self.config.model, allow_import=True)
            read = functools.partial(self.origin.read, dtype=self.config.model.dtype)
            model = weights.opened(lambda rngs: make_model(rngs=rngs), read)
        model.set_attributes(sequence_parallel=self.config.mesh.sequence_parallel)
        return model
