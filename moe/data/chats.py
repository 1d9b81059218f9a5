"""From conversations to tokens with their roles."""

import collections
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from moe.data import roles, turns, variants
from moe.data.chat_encoder import ChatEncoder
from moe.data.conversations import Conversation, Message
from moe.data.roles import Marked, Role
from moe.data.special_tokens import SpecialTokens
from moe.data.template import ChatTemplate, Refusal
from moe.data.turns import Closers, Render, Turn, TurnFinder, TurnsNotFound
from moe.data.variants import Variant
from moe.errors import UsageError, counted, note, warn

if TYPE_CHECKING:
    from tokenizers import Tokenizer

T = TypeVar("T")
Tally = collections.Counter[str]  # Of conversations that are kept, too_long or unscored, and of tokens and their bytes.

END_OF_BYTES = 0xFF  # No UTF-8 text holds it, so it can end the answer of a model that has no special tokens.
_NO_TOKENS = SpecialTokens()
_JOINED = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Habits(NamedTuple):
    """What a probe shows of a template. One that `takes_parts` shows a content only if that is a list of parts."""

    closers: Closers
    takes_parts: bool = False


class Layout(NamedTuple):
    """A rendered conversation.

    Attributes:
      turns: Those that are scored, or if all tokens are, those that are not.
      stop: The token to add, since none ends the last answer.
      ends: The special tokens that its trained turns end with.
    """

    text: str
    turns: Sequence[Turn]
    stop: int | None = None
    ends: Sequence[int] = ()


def _progress(error: UsageError) -> tuple[int, int]:
    """Ranks an attempt to render by how far it got."""
    if isinstance(error, variants.LeftOut):
        return 2, -error.count
    return {TurnsNotFound: 3, Refusal: 1}.get(type(error), 0), 0


class ChatFormat:
    """Tokenises chats with a template. No tokenizer means bytes. `document` has the start and end tokens of a text."""

    def __init__(
        self, template: ChatTemplate, tokenizer: "Tokenizer | None", document: SpecialTokens = _NO_TOKENS
    ) -> None:
        self.template = template
        self._tokenizer, self._document = tokenizer, document
        self._encoder = ChatEncoder(tokenizer, template.source + template.for_tools, template.special)
        self._habits: dict[bool, Habits] = {}  # By whether there are tools.
        self._trained_ends: dict[int, None] = {}

    def _is_a_document(self, chat: Conversation) -> bool:
        """Tells whether a prompt and its completion are read as one text, as by a model without a template."""
        return chat.is_plain and not self.template.source

    def _renderer(self, chat: Conversation, *, goes_on: bool = False) -> Render:
        """Returns the function that renders a chat. With `goes_on`, the assistant's last message is left open."""
        template = self.template
        if self._is_a_document(chat):
            ending = "{{ '\\n' if not add_generation_prompt }}" if self._document.end is None else ""
            template = dataclasses.replace(template, source=_JOINED + ending)
        context = {"tools": self._encoder.hide(chat.tools), "options": self._encoder.hide(chat.options)}

        def render(messages: Sequence[Message], asks: bool) -> str:
            if goes_on and asks and messages[-1]["role"] == "assistant":
                return self._encoder.renamed(template.render_unfinished(messages, **context))
            return self._encoder.renamed(template.render(messages, add_generation_prompt=asks, **context))

        return render

    def _hidden(self, messages: Sequence[Message]) -> list[Message]:
        return [self._encoder.hide(dict(own), of_assistant=own["role"] == "assistant") for own in messages]

    def _first_that_works(self, chat: Conversation, attempt: Callable[[Variant], T]) -> T:
        """Tries each variant of the messages. If none works, it raises the error of that which got furthest."""
        errors = []
        for variant in variants.variants_of(chat.messages, in_parts=self._habits_for(chat).takes_parts):
            try:
                return attempt(variant._replace(messages=self._hidden(variant.messages)))
            except UsageError as error:
                errors.append(error)
        raise max(errors, key=_progress)

    def _habits_for(self, chat: Conversation) -> Habits:
        if self._is_a_document(chat):
            return Habits(Closers())
        if (key := bool(chat.tools)) not in self._habits:
            self._habits[key] = self._probed(chat.tools)
        return self._habits[key]

    def _probed(self, tools: Sequence[object] | None) -> Habits:
        render, errors = self._renderer(Conversation([], tools)), []
        for in_parts in (False, True):
            try:
                text = render(next(variants.variants_of(turns.PROBE, in_parts=in_parts)).messages, False)
                return Habits(turns.closers_of(text, self._encoder), in_parts)
            except UsageError as error:
                errors.append(error)
        raise errors[0]

    @property
    def end_tokens(self) -> list[int]:
        """Where generation stops: at what ends an answer, and at what has ended a turn that `marked` scored."""
        stops = self._habits_for(Conversation([])).closers.stops if self.template.source else []
        return [END_OF_BYTES] if self._tokenizer is None else list(dict.fromkeys([*stops, *self._trained_ends]))

    def prompt(self, chat: Conversation) -> list[int]:
        """Returns the ids for the assistant to answer, or to go on with its own last message."""
        render = self._renderer(chat, goes_on=True)

        def attempt(variant: Variant) -> str:
            variants.check(variant, self._encoder.hide(chat.tools), render, self._encoder, asks=True)
            return render(variant.messages, True)

        return self._start_of(chat) + self._encoder.encode(self._first_that_works(chat, attempt))[0].tolist()

    def _start_of(self, chat: Conversation) -> list[int]:
        start = self._document.start
        return [start] if self._is_a_document(chat) and start is not None else []

    def marked(self, chat: Conversation, *, scores_all: bool, limit: int) -> Marked | None:
        """Returns a chat's tokens with their roles, or None if there are more than `limit`."""
        if (layout := self._layout(chat, scores_all, limit)) is None:
            return None
        ids, spans = self._encoder.encode(layout.text)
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

    def _layout(self, chat: Conversation, scores_all: bool, limit: int) -> Layout | None:
        """Renders a chat and finds its turns. Returns None, before any more work, for one that is far too long."""
        render, encoder = self._renderer(chat), self._encoder

        def attempt(variant: Variant) -> Layout | None:
            if encoder.surely_exceeds(text := render(variant.messages, False), limit):
                return None
            variants.check(variant, encoder.hide(chat.tools), render, encoder, needs_questions=not scores_all)
            return self._with_turns(text, chat, variant.messages, render, scores_all)

        return self._first_that_works(chat, attempt)

    def _with_turns(
        self, text: str, chat: Conversation, messages: Sequence[Message], render: Render, scores_all: bool
    ) -> Layout:
        closers = self._habits_for(chat).closers
        finder = TurnFinder(render, self._encoder, closers)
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
            stops = [*closers.stops, END_OF_BYTES if self._tokenizer is None else self._document.end]
            if "tool_calls" in messages[-1]:
                stops.reverse()  # The token that opens the user's turn would be the wrong one.
            stop = next((id_ for id_ in stops if id_ is not None), None)
        ends = [turn.closer for turn in found if turn.closer is not None]
        if scores_all:
            ignored = [number in eligible and not is_trained for number, is_trained in enumerate(trained)]
            found = list(finder.turns(text, messages, ignored))
        return Layout(text, found, stop, ends)

    def scored_bytes(self, tokens: Marked) -> int:
        """Returns the size of the scored text. A special token counts for one byte, as the end of a document does."""
        ids = roles.ids_of(tokens[roles.is_scored(tokens)])
        if self._tokenizer is None:
            return len(ids)
        is_special = np.isin(ids, [*self._encoder.ids.values(), *self._trained_ends])
        return len(self._tokenizer.decode(ids[~is_special].tolist()).encode()) + int(is_special.sum())

    def usable(self, stored: Path, tally: Tally, *, scores_all: bool, limit: int) -> Iterator[Marked]:
        """Yields the stored chats that fit, and that have a token to score. `tally` counts all."""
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
