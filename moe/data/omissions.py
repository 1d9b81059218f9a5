"""The check that a template shows all that a conversation says."""

import enum
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from moe.data import tracing
from moe.data.chat_markers import SECRET, ChatMarkers
from moe.data.conversations import REASONING, Message, function_of
from moe.data.spellings import Spelling, with_function
from moe.data.turns import Render, windows
from moe.errors import UsageError


class LeftOut(UsageError):
    """It names the first of the `count` things that are missing."""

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

    def __init__(self, markers: ChatMarkers) -> None:
        self.parts: list[_Part] = []
        self._brackets = re.compile(rf"(<[^<>\s]{{1,40}}>|{markers.pattern.pattern})")

    def _tagged(self, value: Any, part: _Part) -> Any:
        if isinstance(value, str) and not value.strip():
            return value
        found = tracing.tagged(value, len(self.parts))
        if tracing.tag(len(self.parts)) in str(found):
            self.parts.append(part)
        return found

    def _answer(self, content: Any, kind: _Kind, number: int) -> Any:
        """What comes before a bracket such as </think> may be reasoning, which templates cut off."""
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
        return with_function(call, changes)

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
    spelling: Spelling,
    tools: Sequence[Any] | None,
    render: Render,
    markers: ChatMarkers,
    *,
    asks: bool = False,
    needs_questions: bool = True,
) -> None:
    """Raises LeftOut unless all reaches the text. Templates drop earlier reasoning on purpose, so that need not.

    Args:
      asks: The text is a prompt for the next answer.
    """
    tagger = _Tagger(markers)
    messages = [tagger.message(own, number) for number, own in enumerate(spelling.messages)]
    text = render(messages, asks)
    shown = {number for _, number in tracing.places(text)}
    before = dict(windows(messages))

    def is_missing(number: int, kind: _Kind, message: int) -> bool:
        match kind:
            case _ if number in shown:
                return False
            case _Kind.QUESTION:
                return needs_questions
            case _Kind.REASONING:
                return message == len(messages) - 1
            case _Kind.BESIDE_A_CALL:  # Some templates take it for reasoning, and show it until an answer follows.
                return tracing.tag(number) not in render([*before[message], messages[message]], False)
        return True

    if missing := [part.kind for number, part in enumerate(tagger.parts) if is_missing(number, *part)]:
        raise LeftOut(missing[0].value, len(missing))
    if spelling.has_parsed_arguments:
        in_python = (tagger.parts[int(own[1])] for own in re.finditer(rf"{tracing.TAG.pattern}': ", text))
        if any(part.kind == _Kind.ARGUMENTS for part in in_python):  # It prints them as they come, so it wants JSON.
            raise LeftOut(_Kind.ARGUMENTS.value)
    for name in (function_of(tool).get("name") for tool in tools or ()):
        if isinstance(name, str) and not re.search(rf"{re.escape(markers.renamed(name))}(?!t{SECRET})", text):
            raise LeftOut("the list of tools")
