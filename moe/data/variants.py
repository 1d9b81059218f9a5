"""The ways to hand one conversation to a template, and the check that it then shows all that the conversation says.

Templates disagree on what a content and a call's arguments are.
"""

import enum
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from moe.data import turns
from moe.data.chat_encoder import SECRET, ChatEncoder
from moe.data.conversations import ORIGINAL, REASONING, Message, check_depth, function_of
from moe.errors import UsageError


class Variant(NamedTuple):
    """The messages of a conversation in one of the forms that templates take."""

    messages: Sequence[Message]
    has_parsed_arguments: bool  # The arguments of a call were a string of JSON, and are now an object.


def _with_function(call: Mapping[str, Any], changes: Mapping[str, object]) -> Mapping[str, Any]:
    """Returns a call with another name or other arguments."""
    function = function_of(call)
    return {**call, **changes} if function is call else {**call, "function": {**function, **changes}}


def _as_object(arguments: object) -> object:
    """Parses the arguments of a call. A string that holds no object, such as a program, stays as it is."""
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
    return _with_function(call, {"arguments": convert({} if arguments is None else arguments)})


def _formed(message: Message, fills_in: bool, as_objects: bool, in_parts: bool) -> Message:
    """Returns one form of a message. With `fills_in`, any content is text, and any call has arguments."""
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


def variants_of(messages: Sequence[Message], *, in_parts: bool) -> Iterator[Variant]:
    """Yields each form once, beginning with that of `transformers`. All of them say the same.

    Args:
      in_parts: The template takes a content only as a list of parts.
    """
    calls = [function_of(call) for own in messages for call in own.get("tool_calls", ())]
    has_strings = any(isinstance(call.get("arguments"), str) for call in calls)
    without_blanks = [own for own in messages if own["role"] != "system" or own["content"].strip()]
    tried = []
    for some, fills_in, as_objects in itertools.product((messages, without_blanks), (False, True), (True, False)):
        formed = [_formed(own, fills_in, as_objects, in_parts) for own in some]
        if formed not in tried:
            tried.append(formed)
            yield Variant(formed, has_strings and as_objects)


class LeftOut(UsageError):
    """A template leaves out `count` things. The message names the first."""

    def __init__(self, what: str, count: int = 1) -> None:
        self.count = count
        super().__init__(
            f"The chat template leaves out {what}. Give a data.chat_template that shows it, or take it out of the data."
        )


class _Kind(enum.Enum):
    SYSTEM = "the system message"
    QUESTION = "a message of the user's"
    OTHER = "a tool's result, or a message of a role that it does not know"
    ANSWER = "an answer"
    REASONING = "the reasoning of the last answer"
    BESIDE_A_CALL = "the text beside a call of a tool"
    CALL = "a call of a tool"
    ARGUMENTS = "the arguments of a call"


_OF_ROLE = {"system": _Kind.SYSTEM, "developer": _Kind.SYSTEM, "user": _Kind.QUESTION}


class _Part(NamedTuple):
    kind: _Kind
    message: int


class _Tagger:
    """Tags each thing that messages say. A tag's number is its place in `parts`."""

    def __init__(self, encoder: ChatEncoder) -> None:
        self.parts: list[_Part] = []
        self._brackets = re.compile(rf"(<[^<>\s]{{1,40}}>|{encoder.pattern.pattern})")

    def _tagged(self, value: Any, part: _Part) -> Any:
        if isinstance(value, str) and not value.strip():
            return value
        found = turns.tagged(value, len(self.parts))
        if turns.tag(len(self.parts)) in str(found):
            self.parts.append(part)
        return found

    def _answer(self, content: Any, kind: _Kind, number: int) -> Any:
        """Tags an answer. What comes before a bracket such as </think> may be reasoning, which templates cut off."""
        if isinstance(content, list):
            return [part | {"text": self._answer(part["text"], kind, number)} for part in content]
        pieces = self._brackets.split(content)
        for place in range(0, len(pieces), 2):
            is_last = place == len(pieces) - 1
            pieces[place] = self._tagged(pieces[place], _Part(kind if is_last else _Kind.REASONING, number))
        return "".join(pieces)

    def _call(self, call: Message, number: int) -> Message:
        kinds, function = {"name": _Kind.CALL, "arguments": _Kind.ARGUMENTS}, function_of(call)
        changes = {key: self._tagged(function[key], _Part(kinds[key], number)) for key in kinds if key in function}
        return _with_function(call, changes)

    def message(self, message: Message, number: int) -> Message:
        fields, role = dict(message), message["role"]
        if "tool_calls" in message:
            fields["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        if role != "assistant":
            if "content" in message:
                fields["content"] = self._tagged(message["content"], _Part(_OF_ROLE.get(role, _Kind.OTHER), number))
            return fields
        if REASONING[0] in message:
            fields |= dict.fromkeys(REASONING, self._tagged(message[REASONING[0]], _Part(_Kind.REASONING, number)))
        if "content" in message:
            kind = _Kind.BESIDE_A_CALL if "tool_calls" in message else _Kind.ANSWER
            fields["content"] = self._answer(message["content"], kind, number)
        return fields


def check(
    variant: Variant,
    tools: Sequence[Any] | None,
    render: turns.Render,
    encoder: ChatEncoder,
    *,
    asks: bool = False,
    needs_questions: bool = True,
) -> None:
    """Raises LeftOut unless all reaches the text. Templates drop earlier reasoning on purpose, so that need not.

    Args:
      asks: The text is a prompt for the next answer.
    """
    tagger = _Tagger(encoder)
    messages = [tagger.message(own, number) for number, own in enumerate(variant.messages)]
    text = render(messages, asks)
    shown = {number for _, number in turns.tags_in(text)}
    before = dict(turns.windows(messages))

    def is_missing(number: int, kind: _Kind, message: int) -> bool:
        match kind:
            case _ if number in shown:
                return False
            case _Kind.QUESTION:
                return needs_questions
            case _Kind.REASONING:
                return message == len(messages) - 1
            case _Kind.BESIDE_A_CALL:  # Some templates take it for reasoning, and show it until an answer follows.
                return turns.tag(number) not in render([*before[message], messages[message]], False)
        return True

    if missing := [part.kind for number, part in enumerate(tagger.parts) if is_missing(number, *part)]:
        raise LeftOut(missing[0].value, len(missing))
    if variant.has_parsed_arguments:
        in_python = (tagger.parts[int(own[1])] for own in re.finditer(rf"{turns.TAG.pattern}': ", text))
        if any(part.kind == _Kind.ARGUMENTS for part in in_python):  # It prints them as they come, so it wants JSON.
            raise LeftOut(_Kind.ARGUMENTS.value)
    for name in (function_of(tool).get("name") for tool in tools or ()):
        if isinstance(name, str) and not re.search(rf"{re.escape(encoder.renamed(name))}(?!t{SECRET})", text):
            raise LeftOut("the list of tools")
