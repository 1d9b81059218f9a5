"""Following the parts of a conversation through a template, by tags that no message can spell."""

import re
from collections.abc import Mapping
from typing import Any

from moe.data.chat_markers import SECRET

TAG = re.compile(rf"t{SECRET}x(\d+)x")


def tag(number: int) -> str:
    return f"t{SECRET}x{number}x"


def tagged(value: Any, number: int) -> Any:
    """Returns a content with a tag in it, or as it is if it holds no string.

    Text is tagged at its end, before any space that a template may trim. An object is tagged in its first key.
    """
    if isinstance(value, str):
        text = value.rstrip()
        return text + tag(number) + value[len(text) :]
    if isinstance(value, list) and value:
        return [tagged(value[0], number), *value[1:]]
    if isinstance(value, Mapping) and value.get("type") == "text" and "text" in value:
        return {**value, "text": tagged(value["text"], number)}
    if isinstance(value, Mapping) and value:
        (key, first), *rest = value.items()
        return dict([(tagged(key, number), first), *rest])
    return value


def places(text: str) -> list[tuple[int, int]]:
    """Returns each tag's place in the text without its tags, and its number."""
    found, removed = [], 0
    for match in TAG.finditer(text):
        found.append((match.start() - removed, int(match[1])))
        removed += len(match[0])
    return found
