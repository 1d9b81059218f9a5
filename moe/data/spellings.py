"""The ways to hand one conversation to a template. Templates disagree on what a content and a call's arguments are."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moe.data.conversations import ORIGINAL, REASONING, Message, check_depth, function_of


@dataclasses.dataclass(frozen=True)
class Spelling:
    """Messages for a template.

    Attributes:
      has_parsed_arguments: The arguments of a call were a string of JSON, and are now an object.
    """

    messages: Sequence[Message]
    has_parsed_arguments: bool


def with_function(call: Mapping[str, Any], changes: Mapping[str, object]) -> Mapping[str, Any]:
    """Returns a call with another name or other arguments."""
    function = function_of(call)
    return {**call, **changes} if function is call else {**call, "function": {**function, **changes}}


def _as_object(arguments: object) -> object:
    """A string that holds no object, such as a program, stays as it is."""
    if not isinstance(arguments, str):
        return arguments
    try:
        found = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    check_depth(found, "A call")
    # An escape may stand for half of a character, which no tokenizer takes.
    is_text = not any("\ud800" <= letter <= "\udfff" for letter in set(json.dumps(found, ensure_ascii=False)))
    return found if isinstance(found, dict) and is_text else arguments


def _as_string(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _call(call: Mapping[str, Any], fills_in: bool, as_objects: bool) -> Mapping[str, Any]:
    arguments = function_of(call).get("arguments")
    if arguments is None and not fills_in:
        return call
    convert = _as_object if as_objects else _as_string
    return with_function(call, {"arguments": convert({} if arguments is None else arguments)})


def _spelled(message: Message, fills_in: bool, as_objects: bool, in_parts: bool) -> Message:
    """If it `fills_in`, a content that was null or an object is text, and a call without arguments has empty ones."""
    fields = {key: own for key, own in message.items() if key != ORIGINAL}
    if in_parts:
        fields["content"] = [{"type": "text", "text": message["content"]}]
    elif ORIGINAL in message and not fills_in:
        fields["content"] = message[ORIGINAL]
    if reasoning := [message[name] for name in REASONING if name in message]:
        fields = dict.fromkeys(REASONING, reasoning[0]) | fields | {REASONING[0]: reasoning[0]}
    if "tool_calls" in message:
        fields["tool_calls"] = [_call(call, fills_in, as_objects) for call in message["tool_calls"]]
    return {key: own for key, own in fields.items() if own is not None}


def spellings(messages: Sequence[Message], *, in_parts: bool) -> Iterator[Spelling]:
    """Yields each way once, beginning with that of `transformers`. All of them say the same.

    Args:
      in_parts: The template takes a content only as a list of parts.
    """
    calls = [function_of(call) for own in messages for call in own.get("tool_calls", ())]
    has_strings = any(isinstance(call.get("arguments"), str) for call in calls)
    without_blanks = [own for own in messages if own["role"] != "system" or own["content"].strip()]
    tried = []
    for some, fills_in, as_objects in itertools.product((messages, without_blanks), (False, True), (True, False)):
        spelled = [_spelled(own, fills_in, as_objects, in_parts) for own in some]
        if spelled not in tried:
            tried.append(spelled)
            yield Spelling(spelled, has_strings and as_objects)
