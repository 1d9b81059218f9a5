"""Where the assistant's turns begin and end in a rendered conversation, whatever the template."""

import bisect
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from moe.data.chat_encoder import NAME, SECRET, ChatEncoder, Span
from moe.data.conversations import MAX_MESSAGES, Message
from moe.errors import UsageError

# Takes messages, and whether to ask for the next answer. The text has secret names for the special tokens.
Render = Callable[[Sequence[Message], bool], str]

TAG = re.compile(rf"t{SECRET}x(\d+)x")


def tag(number: int) -> str:
    """Returns a string that no message can spell, by which a part of one is followed through a template."""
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


def tags_in(text: str) -> list[tuple[int, int]]:
    """Returns each tag's place in the text without its tags, and its number."""
    found, removed = [], 0
    for match in TAG.finditer(text):
        found.append((match.start() - removed, int(match[1])))
        removed += len(match[0])
    return found


# The tags that `closers_of` looks for: after an earlier answer, the next question, the last reasoning and its answer.
_EARLIER, _QUESTION, _REASONING, _LAST = range(4)
PROBE: Sequence[Message] = [
    {"role": "user", "content": "Probe"},
    {"role": "assistant", "content": tag(_EARLIER)},
    {"role": "user", "content": tag(_QUESTION)},
    {"role": "assistant", "content": tag(_LAST), "reasoning_content": tag(_REASONING)},
]
_UNIT = re.compile(rf"{NAME.pattern}|<[^<>\s]*>|(?:(?!{NAME.pattern})\w)+|.", re.DOTALL)


class TurnsNotFound(UsageError):
    def __init__(self) -> None:
        super().__init__(
            "The chat template changes or leaves out a message, so the assistant's turns cannot be found. "
            "Give another data.chat_template, or set data.chat_loss=all."
        )


class Turn(NamedTuple):
    start: int
    end: int
    closer: int | None = None  # The special token that it ends with.


class Closers(NamedTuple):
    """The special tokens that end an answer under one template, where any does.

    Attributes:
      within: Before another message. Without `last`, it is the next speaker's own special token.
      last: At the end of a conversation.
      trailing: The special token that such a conversation ends with, which may come after `last`.
      is_ambiguous: `within` also lies inside a turn, as after reasoning, so generation cannot stop there.
    """

    within: int | None = None
    last: int | None = None
    trailing: int | None = None
    is_ambiguous: bool = False

    @property
    def stops(self) -> list[int]:
        found = (self.last, None if self.is_ambiguous else self.within)
        return list(dict.fromkeys(id_ for id_ in found if id_ is not None))


def closers_of(text: str, encoder: ChatEncoder) -> Closers:
    """Returns the tokens that end answers in the rendered `PROBE`."""
    _, *pieces = TAG.split(text)
    after = {int(number): piece for number, piece in zip(pieces[::2], pieces[1::2], strict=True)}
    if _LAST not in after:
        raise UsageError("The chat template leaves out the assistant's answers. Give another data.chat_template.")
    ending, gap = after[_LAST], after.get(_EARLIER, "")
    last = trailing = encoder.last_in(ending)
    if trailing is None or not gap.startswith(ending.rstrip()):  # More than the answer ends here, or nothing does.
        last = next((own.id for own in encoder.within(ending)), None)
    between = encoder.within(gap)
    within = last if last in [own.id for own in between] else next((own.id for own in between), None)
    if last is None and between and gap[: between[0].start].strip():  # It lies deep in the next speaker's opening.
        within = None
    is_ambiguous = within != last and within in [own.id for own in encoder.within(after.get(_REASONING, ""))]
    return Closers(within, last, trailing, is_ambiguous)


def _shared(one: str, other: str) -> int:
    """Returns the length of their common beginning, which never ends inside a special token, a bracket or a word."""
    if other.startswith(one):
        return len(one)
    length = len(os.path.commonprefix([one, other]))  # noqa: RUF071
    return next(unit.start() for unit in _UNIT.finditer(one) if unit.end() > length)


def _system_messages(messages: Sequence[Message]) -> int:
    """Returns how many system messages come first."""
    return next((n for n, own in enumerate(messages) if own["role"] not in ("system", "developer")), len(messages))


def windows(messages: Sequence[Message]) -> Iterator[tuple[int, list[Message]]]:
    """Yields the number of each of the assistant's messages, and a short conversation that leads up to it.

    That has the system messages, the last question, and any call whose results followed. Rendering all that came
    before each turn would take quadratic time.
    """
    opening = _system_messages(messages)
    question: list[Message] = []
    previous = opening - 1
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        since = list(messages[previous + 1 : number])
        if asked := [own for own in since if own["role"] == "user"]:
            question = asked[-1:]
        elif previous >= opening:
            since = [*question, messages[previous], *since]
        yield number, [*messages[:opening], *since]
        previous = number


def _anchored(messages: Sequence[Message], wanted: Sequence[bool]) -> list[Message]:
    """Tags the messages around the wanted turns. It spares what a template may rewrite, such as a system message."""
    opening, is_wanted = _system_messages(messages), [*wanted, False]

    def is_anchor(number: int, message: Message) -> bool:
        if is_wanted[number] or "content" not in message:
            return False
        borders_a_turn = is_wanted[number - 1] or is_wanted[number + 1]
        return borders_a_turn or (number >= opening and message["role"] != "assistant")

    return [
        {**own, "content": tagged(own["content"], number)} if is_anchor(number, own) else own
        for number, own in enumerate(messages)
    ]


class TurnFinder:
    """Finds turns under one template. Each lies between the contents of other messages, which are tagged."""

    def __init__(self, render: Render, encoder: ChatEncoder, closers: Closers) -> None:
        self._render, self._encoder, self._closers = render, encoder, closers

    def turns(self, text: str, messages: Sequence[Message], wanted: Sequence[bool]) -> Iterator[Turn]:
        """Yields a turn for each run of `wanted` messages, which are the assistant's and not the first."""
        if not any(wanted):
            return
        anchored = _anchored(messages, wanted)
        with_anchors = self._render(anchored, False)
        if TAG.sub("", with_anchors) != text:
            raise TurnsNotFound
        anchors = tags_in(with_anchors)
        place_of, before = {number: place for place, number in anchors}, dict(windows(anchored))
        for is_turn, group in itertools.groupby(range(len(messages)), wanted.__getitem__):
            if not is_turn:
                continue
            numbers = list(group)
            first, past = numbers[0], numbers[-1] + 1
            if first - 1 not in place_of or (past < len(messages) and past not in place_of):
                raise TurnsNotFound
            # The last anchor before the turn need not be that of the last message, which a template may move.
            *earlier, asking = TAG.split(self._render(before[first], True))
            if not earlier or (begin := place_of.get(int(earlier[-1]))) is None:
                raise TurnsNotFound
            following = bisect.bisect_right(anchors, (begin, len(messages)))
            between = text[begin : anchors[following][0] if following < len(anchors) else None]
            closed = between
            if past < len(messages):
                closed = TAG.split(self._render([*before[first], *anchored[first:past]], False))[-1]
            if not between.startswith(asking):
                asking = self._opening(before[first], anchored[first], asking)
            start, end, closer = self._within(between, asking, closed)
            yield Turn(begin + start, begin + end, closer)

    def _opening(self, before: Sequence[Message], answer: Message, asking: str) -> str:
        """Returns `asking` as it is written before an answer. A prompt's last message may be closed otherwise."""
        own = tag(MAX_MESSAGES)
        content = [{"type": "text", "text": own}] if isinstance(answer.get("content"), list) else own
        text, is_shown, _ = self._render([*before, {"role": "assistant", "content": content}], False).partition(own)
        opening = TAG.split(text)[-1]
        ends_alike = _UNIT.findall(opening.rstrip())[-1:] == _UNIT.findall(asking.rstrip())[-1:]
        return opening if is_shown and ends_alike else asking

    def _within(self, between: str, asking: str, closed: str) -> Turn:
        """Finds a turn in the text `between` two anchors.

        Args:
          asking: What would follow the first anchor in a prompt. It may go on, as with a <think> that the turn lacks.
          closed: What would follow it if the conversation ended with this turn.
        """
        start = _shared(asking, between)
        present, own = self._encoder.within(between, start), self._encoder.within(closed, _shared(asking, closed))
        closer = self._own_closer(present, own, self._encoder.last_in(closed))
        if closer is None and self._closers.within is not None:  # The next speaker's special token ends it.
            written = {place.id for place in own}
            closer = next((place for place in present if place.id not in written), None)
        if closer is None:
            return Turn(start, max(start, _shared(closed, between)))
        if closer.id == self._closers.within and self._closers.is_ambiguous:  # It would teach the model not to stop.
            return Turn(start, closer.start)
        return Turn(start, closer.end, closer.id)

    def _own_closer(self, present: Sequence[Span], own: Sequence[Span], trailing: int | None) -> Span | None:
        """Returns the closer of a turn's last message. A call may have one that no answer has."""
        closers = self._closers
        if closers.last is None:
            return None
        ids = {closers.within, closers.last, None if trailing == closers.trailing else trailing}
        count = sum(place.id in ids for place in own)
        return next(reversed([place for place in present if place.id in ids][:count]), None)
