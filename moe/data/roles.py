"""What a token of a chat is there for. The role lies in its id's top bits, so chats travel in windows as text does."""

import enum

import numpy as np
from jaxtyping import Bool, Int

from moe.data.batch import Example

Marked = Int[np.ndarray, " tokens"]  # Ids with their roles.

_ID_BITS = 28


class Role(enum.IntEnum):
    TEXT = 0  # Of no chat.
    SCORED = 1
    CONTEXT = 2
    FIRST = 3  # Of its conversation, so nothing predicts it.
    PADDING = 4


PADDING = Role.PADDING << _ID_BITS


def marked(ids: Int[np.ndarray, " n"], roles: Int[np.ndarray, " n"]) -> Marked:
    return (ids | roles << _ID_BITS).astype(np.int32)


def ids_of(tokens: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    return tokens & ((1 << _ID_BITS) - 1)


def roles_of(tokens: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    return tokens >> _ID_BITS


def is_scored(targets: Int[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    return roles_of(targets) <= int(Role.SCORED)


def as_example(window: Marked, unscored: int | None = None) -> Example:
    """Decodes a window of text or of packed chats. Its padding is cut, but for the target of the last real token."""
    window = window[: np.count_nonzero(window[:-1] != PADDING) + 1]
    roles = roles_of(window)
    example = {"tokens": ids_of(window), "weights": is_scored(window) & (window != unscored)}
    if roles[0] != Role.TEXT:
        example["segment_ids"] = (roles >= Role.FIRST).cumsum()
    return example
