"""What each `data.version` does. A stored run keeps its own, faults included, and so resumes on the same batches."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from moe.data.markers import Choice, Markers


class Rules(NamedTuple):
    """Without each, a version does what the one before it did.

    Attributes:
      knows_formats: Tables, JSON arrays and the headers of token files are read as such.
      marks_documents: With the start and end tokens that a model declares, and with the ids of the whole text.
      reads_exactly: No file, row or character is lost or added in silence, and no ordinary token ends a document.
      keeps_sides: A document's content or a dataset's split decides what is held out.
      goes_on: A run that starts from another goes on through each source from where that one was.
      reads_chats: A record without text may be a conversation.
      reads_chats_whole: Chats are read in all their usual shapes, and all that a record says is rendered and scored.
      splits_by_question: Conversations that begin with the same question lie on one side.
    """

    knows_formats: bool = True
    marks_documents: bool = True
    reads_exactly: bool = True
    keeps_sides: bool = True
    goes_on: bool = True
    reads_chats: bool = True
    reads_chats_whole: bool = True
    splits_by_question: bool = True

    def special_tokens(self, name: str | None, start: "Choice", end: "Choice") -> "Markers":
        """Returns the start and end tokens for `data.tokenizer=name`."""
        from moe.data import markers

        return markers.of_tokenizer(name, start, end, self)

    def declared_tokens(self, folder: Path, tokenizer: "Tokenizer | None") -> "Markers":
        """Returns the start and end tokens that the files of a run or a model declare."""
        from moe.data import markers

        return markers.of_folder(folder, tokenizer, self)


NEWEST = 4
_THIRD = Rules(reads_chats_whole=False, splits_by_question=False)
_SECOND = _THIRD._replace(reads_exactly=False, keeps_sides=False, goes_on=False, reads_chats=False)
RULES = {1: _SECOND._replace(knows_formats=False, marks_documents=False), 2: _SECOND, 3: _THIRD, NEWEST: Rules()}
