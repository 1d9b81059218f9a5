"""Tokenising a rendered chat so that only the template can write a special token, such as <|im_end|>."""

import json
import re
import secrets
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

from moe.data.tokenizer import parse_tokenizer
from moe.errors import import_extra

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SECRET = secrets.token_hex(8)  # In names that no message can spell. No token depends on it.
NAME = re.compile(rf"n{SECRET}x\d+x")  # Of a special token that the template wrote.

_COUNTED_AT_ONCE = 1 << 16  # Characters.
_COST_OF_A_CUT = 64  # Tokens. A cut adds no more than it takes to spell a name out.


class Span(NamedTuple):
    """Where a special token's name lies in a text."""

    start: int
    end: int
    id: int


class ChatEncoder:
    """Tokenises a rendered chat, and tells the template's special tokens from the same spelling in a message.

    While the template runs, a message's are hidden. Then the template's get names that nobody can type, and only those
    names are tokens. Those in `declared` are special by the tokenizer's config, whatever `tokenizer.json` says.
    """

    def __init__(self, tokenizer: "Tokenizer | None", template: str, declared: Collection[str] = ()) -> None:
        self._hidden, self._named = f"h{SECRET}x{{}}x", f"n{SECRET}x{{}}x"
        whole = json.loads(tokenizer.to_str()) if tokenizer else {"added_tokens": []}
        for own in whole["added_tokens"]:
            own["special"] |= own["content"] in declared
        # Some models do not flag their special tokens. The assistant may write those, as it does <think>.
        special = [own for own in whole["added_tokens"] if own["special"] or self._is_in(template, own["content"])]
        for token in sorted(set(declared) - {own["content"] for own in special}):
            if tokenizer and (id_ := tokenizer.token_to_id(token)) is not None:
                special.append({"id": id_, "content": token, "special": True})
        self.ids = {own["content"]: own["id"] for own in special}
        self._ordinary = {own["content"] for own in special if not own["special"]}
        self._spellings = {id_: spelling for spelling, id_ in self.ids.items()}
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)")
        self._tokenizer, self._own_ids = None, {}
        if tokenizer:
            for own in special:
                own["special"] = True
            # A post-processor may trim the offsets.
            self._tokenizer = parse_tokenizer(json.dumps(whole | {"post_processor": None}), "The tokenizer")
            added = import_extra("tokenizers", "A chat").AddedToken
            flags = "lstrip", "rstrip", "normalized"
            names = [added(self.name(own["id"]), **{flag: own.get(flag, False) for flag in flags}) for own in special]
            self._tokenizer.add_tokens(names)
            self._own_ids = {self._tokenizer.token_to_id(self.name(id_)): id_ for id_ in self._spellings}

    @staticmethod
    def _is_in(template: str, token: str) -> bool:
        return bool(token.strip()) and token in template

    @staticmethod
    def within(renamed: str, start: int = 0) -> list[Span]:
        return [Span(*found.span(), int(found[0].split("x")[1])) for found in NAME.finditer(renamed, start)]

    def last_in(self, renamed: str) -> int | None:
        """Returns the special token that the text ends with, if any."""
        return next((own.id for own in self.within(renamed)[-1:] if not renamed[own.end :].strip()), None)

    def name(self, id_: int) -> str:
        return self._named.format(id_)

    def hide(self, value: Any, *, of_assistant: bool = False) -> Any:
        def hidden(found: re.Match[str]) -> str:
            return found[0] if of_assistant and found[0] in self._ordinary else self._hidden.format(self.ids[found[0]])

        if isinstance(value, dict):
            return {self.hide(key): self.hide(own, of_assistant=of_assistant) for key, own in value.items()}
        if isinstance(value, list):
            return [self.hide(own, of_assistant=of_assistant) for own in value]
        return self.pattern.sub(hidden, value) if isinstance(value, str) else value

    def renamed(self, rendered: str) -> str:
        text = self.pattern.sub(lambda found: self.name(self.ids[found[0]]), rendered)
        return re.sub(self._hidden.format(r"(\d+)"), lambda found: self._spellings[int(found[1])], text)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Tells whether a long text has too many tokens, from its beginning. All of it would take gigabytes."""
        count = 0
        for first in range(0, len(text) - _COUNTED_AT_ONCE, _COUNTED_AT_ONCE):
            count += len(self.encode(text[first : first + _COUNTED_AT_ONCE])[0]) - _COST_OF_A_CUT
            if count > limit:
                return True
        return False

    def encode(self, text: str) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, "n 2"]]:
        """Returns the ids of a `renamed` text, and where in it each begins and ends."""
        if self._tokenizer is None:
            starts = np.repeat(np.arange(len(text)), [len(letter.encode()) for letter in text])
            return np.array(list(text.encode()), int), np.stack([starts, starts + 1], 1)
        found = self._tokenizer.encode(text, add_special_tokens=False)
        return np.array([self._own_ids.get(id_, id_) for id_ in found.ids], int), np.reshape(found.offsets, (-1, 2))
