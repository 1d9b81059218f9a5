"""One source of a run, as tokens to train on and tokens to evaluate."""

import hashlib
import json
from typing import NamedTuple

from moe.data.sampler import Tokens


class HeldOut(NamedTuple):
    tokens: Tokens
    text_bytes: int | None  # Unknown for token files without their tokenizer.
    scored: int  # The tokens that are no start token, or in a chat those that have a weight.
    sha256: str  # Before tokenising.
    has_chats: bool = False


class Prepared(NamedTuple):
    train: Tokens
    held_out: HeldOut
    vocab_size: int
    sha256: str


def hash_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
