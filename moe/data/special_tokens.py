"""The one meaning of a document: the ids that begin and end it, from what a model and its tokenizer declare.

A document is its start token, if there is one, then its text, then its end token, or without one a newline. The start
token is never scored. The end is, and counts for one byte.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from moe.data import tokenizer as tokenizing
from moe.data.versions import end_by_spelling
from moe.errors import UsageError, warn
from moe.files import read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

AUTO = "auto"
Choice = int | str | None  # An id, a token as it is spelled, AUTO, or none.

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "<EOS_TOKEN>", "[SEP]")
_BY_ID = ("config.json", "pretrained.json", "generation_config.json")
_BY_NAME = ("tokenizer_config.json", "special_tokens_map.json")
DECLARING_FILES = ("config.json", "generation_config.json", *_BY_NAME)


class SpecialTokens(NamedTuple):
    """The special tokens that start and end a document."""

    start: int | None = None
    end: int | None = None

    @property
    def before(self) -> int | None:
        """The token that a document's first follows in training."""
        return self.end if self.start is None else self.start

    def as_keys(self) -> dict[str, int | None]:
        return {"start_token": self.start, "end_token": self.end}


def _usual_end(tokenizer: "Tokenizer") -> int | None:
    """Returns a token that usually ends documents, a special one first. As an ordinary one, `</s>` is an HTML tag."""
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    usual = [token for token in _USUAL_ENDS if token in special] + [token for token in _USUAL_ENDS if token != "</s>"]
    return next((id_ for id_ in map(tokenizer.token_to_id, usual) if id_ is not None), None)


def added_by(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """Returns the ids that a tokenizer puts before a text, and those that it puts after one."""
    encoding = tokenizer.encode("a")
    of_text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not of_text:
        return [], []
    return encoding.ids[: of_text[0]], encoding.ids[of_text[-1] + 1 :]


def _stated(folder: Path, names: Sequence[str], key: str) -> Iterator[object]:
    for name in names:
        if not (folder / name).is_file():
            continue
        try:
            value = read_json(folder / name).get(key)
        except UsageError as error:  # It may be another program's.
            warn(f"No start or end token is taken from {name}. {error}")
        else:
            yield from value if isinstance(value, list) else [value]


def named_ids(folder: Path, kind: str, tokenizer: "Tokenizer") -> list[int]:
    """Returns the ids that the tokenizer's own files name as `kind`, which is bos or eos."""
    tokens = _stated(folder, _BY_NAME, f"{kind}_token")
    spelled = [token.get("content") if isinstance(token, dict) else token for token in tokens]
    ids = [tokenizer.token_to_id(token) for token in spelled if isinstance(token, str)]
    return [id_ for id_ in ids if id_ is not None]


def declared_ids(folder: Path, kind: str, tokenizer: "Tokenizer | None") -> list[int]:
    """Returns the ids that the model's files declare as `kind`, and then those that the tokenizer's name."""
    found = list(_stated(folder, _BY_ID, f"{kind}_token_id"))
    if tokenizer:
        found += named_ids(folder, kind, tokenizer)
    size = tokenizing.vocab_size(tokenizer) if tokenizer else 2**31
    return list(dict.fromkeys(id_ for id_ in found if isinstance(id_, int) and 0 <= id_ < size))


_FindEnd = Callable[["Tokenizer"], int | None]


def of_folder(folder: Path, tokenizer: "Tokenizer | None", usual_end: _FindEnd = _usual_end) -> SpecialTokens:
    """Returns the tokens that the folder of a run, a model or a tokenizer declares."""
    if (folder / "run.json").is_file():
        if recorded := read_json(folder / "run.json").get("documents"):
            return SpecialTokens(recorded["start_token"], recorded["end_token"])
        return SpecialTokens(end=end_by_spelling(tokenizer))
    starts, ends = (declared_ids(folder, kind, tokenizer) for kind in ("bos", "eos"))
    return of_declarations(starts, ends, tokenizer, usual_end)


def of_declarations(
    starts: list[int], ends: list[int], tokenizer: "Tokenizer | None", usual_end: _FindEnd = _usual_end
) -> SpecialTokens:
    before, after = added_by(tokenizer) if tokenizer else ([], [])
    start = next(iter([*before[:1], *starts]), None)
    end = next(iter([*ends, *after[-1:]]), None)
    if end is None and tokenizer and (end := usual_end(tokenizer)) is not None:
        spelled = tokenizer.id_to_token(end)
        warn(f"Nothing beside this tokenizer says what ends a document, so {spelled} does. data.end_token chooses.")
    return SpecialTokens(None if start == end else start, end)


def _declared_beside(name: str, tokenizer: "Tokenizer") -> SpecialTokens:
    return of_folder(tokenizing.folder_with(name, DECLARING_FILES), tokenizer)


def chosen(
    start: Choice, end: Choice, declared: Callable[[], SpecialTokens], tokenizer: "Tokenizer | None"
) -> SpecialTokens:
    """Returns the tokens that `data.start_token` and `data.end_token` choose, and the declared ones for `auto`."""
    own = declared() if AUTO in (start, end) else SpecialTokens()

    def id_of(key: str, choice: Choice, default: int | None) -> int | None:
        if choice == AUTO:
            return default
        id_ = (tokenizer and tokenizer.token_to_id(choice)) if isinstance(choice, str) else choice
        if choice is not None and (id_ is None or (tokenizer and id_ >= tokenizing.vocab_size(tokenizer))):
            raise UsageError(f"{key}={choice!r} is no token of the tokenizer. Give an id, a token, auto or null.")
        return id_

    start, end = id_of("data.start_token", start, own.start), id_of("data.end_token", end, own.end)
    return SpecialTokens(None if start == end else start, end)


def of_tokenizer(
    name: str | None,
    start: Choice = AUTO,
    end: Choice = AUTO,
    declared: Callable[[str, "Tokenizer"], SpecialTokens] = _declared_beside,
) -> SpecialTokens:
    """Returns the start and end tokens for `data.tokenizer=name`."""
    if name is None or name == tokenizing.BYTES:
        return chosen(start, end, SpecialTokens, None)
    if name == tokenizing.BPE:  # It is yet to be trained, and its one special token comes first.
        start, end = (0 if choice == tokenizing.BPE_END else choice for choice in (start, end))
        return chosen(start, end, lambda: SpecialTokens(end=0), None)
    tokenizer = tokenizing.read_tokenizer(tokenizing.find_tokenizer(name))
    return chosen(start, end, lambda: declared(name, tokenizer), tokenizer)
