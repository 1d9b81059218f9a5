"""From conversations to tokens with their roles."""

import collections
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from moe.data import chats_of_version_3, omissions, roles, turns
from moe.data.chat_markers import ChatMarkers
from moe.data.conversations import Conversation, Message
from moe.data.markers import Markers
from moe.data.roles import Marked, Role
from moe.data.spellings import Spelling, spellings
from moe.data.template import ChatTemplate, Refusal
from moe.data.turns import Closers, Render, Turn, TurnFinder, TurnsNotFound
from moe.data.versions import NEWEST, RULES, Rules
from moe.errors import UsageError, counted, note, warn

if TYPE_CHECKING:
    from tokenizers import Tokenizer

T = TypeVar("T")
Tally = collections.Counter[str]  # Of conversations that are kept, too_long or unscored, and of tokens and their bytes.

END_OF_BYTES = 0xFF  # No UTF-8 text holds it, so it can end the answer of a model that has no markers.
_NO_MARKERS = Markers()
_JOINED = "{% for message in messages %}{{ message.content }}{% endfor %}"


class _Habits(NamedTuple):
    """What a probe shows of a template. One that `takes_parts` shows a content only if that is a list of parts."""

    closers: Closers
    takes_parts: bool = False


class _Layout(NamedTuple):
    """A rendered conversation.

    Attributes:
      turns: Those that are scored, or if all tokens are, those that are not.
      stop: The token to add, since none ends the last answer.
      ends: The markers that its trained turns end with.
    """

    text: str
    turns: Sequence[Turn]
    stop: int | None = None
    ends: Sequence[int] = ()


def _progress(error: UsageError) -> tuple[int, int]:
    """Ranks an attempt to render by how far it got."""
    if isinstance(error, omissions.LeftOut):
        return 2, -error.count
    return {TurnsNotFound: 3, Refusal: 1}.get(type(error), 0), 0


class ChatFormat:
    """A template with a tokenizer, or with None for bytes. `document` has the tokens that begin and end a text."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: "Tokenizer | None",
        document: Markers = _NO_MARKERS,
        rules: Rules = RULES[NEWEST],
    ) -> None:
        self.template = template
        self._tokenizer, self._document, self._rules = tokenizer, document, rules
        self._markers = ChatMarkers(tokenizer, template.source + template.for_tools, template.special)
        self._habits: dict[bool, _Habits] = {}  # By whether there are tools.
        self._trained_ends: dict[int, None] = {}

    def _is_a_document(self, chat: Conversation) -> bool:
        """A model without a template reads a prompt and its completion as one text."""
        return chat.is_plain and not self.template.source

    def _renderer(self, chat: Conversation, *, goes_on: bool = False) -> Render:
        """If it `goes_on`, a prompt that ends with the assistant leaves that message open."""
        template = self.template
        if self._is_a_document(chat):
            ending = "{{ '\\n' if not add_generation_prompt }}" if self._document.end is None else ""
            template = dataclasses.replace(template, source=_JOINED + ending)
        context = {"tools": self._markers.hide(chat.tools), "options": self._markers.hide(chat.options)}

        def render(messages: Sequence[Message], asks: bool) -> str:
            if goes_on and asks and messages[-1]["role"] == "assistant":
                return self._markers.renamed(template.render_unfinished(messages, **context))
            return self._markers.renamed(template.render(messages, add_generation_prompt=asks, **context))

        return render

    def _hidden(self, messages: Sequence[Message]) -> list[Message]:
        return [self._markers.hide(dict(own), of_assistant=own["role"] == "assistant") for own in messages]

    def _first_that_works(self, chat: Conversation, attempt: Callable[[Spelling], T]) -> T:
        """Tries each spelling of the messages. If none works, it raises the error of that which got furthest."""
        errors = []
        for spelling in spellings(chat.messages, in_parts=self._habits_for(chat).takes_parts):
            try:
                return attempt(dataclasses.replace(spelling, messages=self._hidden(spelling.messages)))
            except UsageError as error:
                errors.append(error)
        raise max(errors, key=_progress)

    def _habits_for(self, chat: Conversation) -> _Habits:
        if self._is_a_document(chat):
            return _Habits(Closers())
        if (key := bool(chat.tools)) not in self._habits:
            self._habits[key] = self._probed(chat.tools)
        return self._habits[key]

    def _probed(self, tools: Sequence[object] | None) -> _Habits:
        if not self._rules.reads_chats_whole:
            return _Habits(chats_of_version_3.closers(self._renderer(Conversation([])), self._markers))
        render, errors = self._renderer(Conversation([], tools)), []
        for in_parts in (False, True):
            try:
                text = render(next(spellings(turns.PROBE, in_parts=in_parts)).messages, False)
                return _Habits(turns.closers_of(text, self._markers), in_parts)
            except UsageError as error:
                errors.append(error)
        raise errors[0]

    @property
    def end_tokens(self) -> list[int]:
        """Where generation stops: at what ends an answer, and at what has ended a turn that `marked` scored."""
        closers = self._habits_for(Conversation([])).closers if self.template.source else Closers()
        stops = closers.stops if self._rules.reads_chats_whole else closers.stops[:1]
        if self._tokenizer is None and self._rules.reads_chats_whole:
            return [END_OF_BYTES]
        return list(dict.fromkeys([*stops, *self._trained_ends]))

    def prompt(self, chat: Conversation) -> list[int]:
        """Returns the ids for the assistant to answer, or to go on with its own last message."""
        render = self._renderer(chat, goes_on=True)

        def attempt(spelling: Spelling) -> str:
            omissions.check(spelling, self._markers.hide(chat.tools), render, self._markers, asks=True)
            return render(spelling.messages, True)

        return self._start_of(chat) + self._markers.encode(self._first_that_works(chat, attempt))[0].tolist()

    def _start_of(self, chat: Conversation) -> list[int]:
        start = self._document.start
        return [start] if self._is_a_document(chat) and start is not None else []

    def marked(self, chat: Conversation, *, scores_all: bool, limit: int) -> Marked | None:
        """Returns its tokens with their roles, or None if there are more than `limit`."""
        if (layout := self._layout(chat, scores_all, limit)) is None:
            return None
        ids, spans = self._markers.encode(layout.text)
        usual, in_turns = (Role.SCORED, Role.CONTEXT) if scores_all else (Role.CONTEXT, Role.SCORED)
        found, (starts, ends) = np.full(len(ids), usual), np.ascontiguousarray(spans.T)
        for turn in layout.turns:
            found[ends.searchsorted(turn.start, "right") : starts.searchsorted(turn.end)] = in_turns
        before, after = self._start_of(chat), [] if layout.stop is None else [layout.stop]
        ids = np.concatenate([before, ids, after]).astype(int)
        if len(ids) > limit:
            return None
        found = np.concatenate([[Role.CONTEXT] * len(before), found, [Role.SCORED] * len(after)]).astype(int)
        found[:1] = Role.FIRST
        self._trained_ends |= dict.fromkeys([*layout.ends, *after])
        return roles.marked(ids, found)

    def _layout(self, chat: Conversation, scores_all: bool, limit: int) -> _Layout | None:
        """Returns None for a conversation that is far too long, before any more work is spent on it."""
        render, markers = self._renderer(chat), self._markers
        if not self._rules.reads_chats_whole:
            text = render(messages := self._hidden(chat.messages), False)
            if markers.surely_exceeds(text, limit) or len(markers.encode(text)[0]) > limit:
                return None
            found = chats_of_version_3.turns(
                text, messages, chat.given, render, markers, self._habits_for(chat).closers
            )
            return _Layout(text, [] if scores_all else list(found))

        def attempt(spelling: Spelling) -> _Layout | None:
            if markers.surely_exceeds(text := render(spelling.messages, False), limit):
                return None
            omissions.check(spelling, markers.hide(chat.tools), render, markers, needs_questions=not scores_all)
            return self._with_turns(text, chat, spelling.messages, render, scores_all)

        return self._first_that_works(chat, attempt)

    def _with_turns(
        self, text: str, chat: Conversation, messages: Sequence[Message], render: Render, scores_all: bool
    ) -> _Layout:
        closers = self._habits_for(chat).closers
        finder = TurnFinder(render, self._markers, closers)
        answers = [number for number, own in enumerate(messages) if own["role"] == "assistant"]
        given = 0 if scores_all else sum(own["role"] == "assistant" for own in chat.messages[: chat.given])
        eligible = set(answers[given:]) - {0}  # An assistant that speaks first answers nothing.
        trained = [number in eligible and "weight" not in own for number, own in enumerate(messages)]
        try:
            found = list(finder.turns(text, messages, trained))
        except TurnsNotFound:
            if not scores_all:
                raise
            found = [Turn(0, len(text), closers.last)]
        stop = None
        if trained[-1] and found[-1].closer is None:
            # After a call, the user's marker would be the wrong one.
            stops = [*closers.stops, END_OF_BYTES if self._tokenizer is None else self._document.end][
                :: -1 if "tool_calls" in messages[-1] else 1
            ]
            stop = next((id_ for id_ in stops if id_ is not None), None)
        ends = [turn.closer for turn in found if turn.closer is not None]
        if scores_all:
            ignored = [number in eligible and not is_trained for number, is_trained in enumerate(trained)]
            found = list(finder.turns(text, messages, ignored))
        return _Layout(text, found, stop, ends)

    def scored_bytes(self, tokens: Marked) -> int:
        """A marker counts for one, as the end of a document does."""
        ids = roles.ids_of(tokens[roles.is_scored(tokens)])
        if self._tokenizer is None:
            return len(ids)
        is_marker = np.isin(ids, [*self._markers.ids.values(), *self._trained_ends])
        return len(self._tokenizer.decode(ids[~is_marker].tolist()).encode()) + int(is_marker.sum())

    def usable(self, stored: Path, tally: Tally, *, scores_all: bool, limit: int) -> Iterator[Marked]:
        """Those in a store that fit, and that have a token to score. `tally` counts all."""
        for chat in read_stored(stored):
            try:
                tokens = self.marked(chat, scores_all=scores_all, limit=limit) if chat.messages else np.zeros(0, int)
            except UsageError as error:
                raise UsageError(f"{error} The conversation begins {json.dumps(chat.messages):.120}") from error
            if tokens is None:
                tally["too_long"] += 1
            elif not (scored := int(roles.is_scored(tokens).sum())):
                tally["unscored"] += 1
            else:
                tally.update(kept=1, tokens=len(tokens), scored=scored, bytes=self.scored_bytes(tokens))
                yield tokens


def read_stored(stem: Path) -> Iterator[Conversation]:
    with stem.with_suffix(".bin").open("rb") as lines:
        yield from map(Conversation.from_stored, lines)


def report(where: str, tally: Tally, limit: str, refusal: type[UsageError] = UsageError) -> None:
    """Says what was left out, and refuses if that is all. `limit` names the longest that a conversation may be."""
    total = counted(tally["kept"] + tally["too_long"] + tally["unscored"], "conversation")
    too_long = f"{tally['too_long']:,} of {total} are longer than {limit}"
    unscored = f"{tally['unscored']:,} of {total} have no answer of the assistant's to score"
    if not tally["kept"]:
        raise refusal(f"{where}: {too_long if tally['too_long'] else unscored}, and none is left.")
    if tally["too_long"]:
        warn(f"{where}: {too_long}, and are left out.")
    if tally["unscored"]:
        note(f"{where}: {unscored}, and are left out.")
