"""All that an older `data.version` does differently. A stored run keeps its own, and so resumes on the same batches.

This module is quick to import, and answers what the runner asks. `older.py` replaces steps of reading the data.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from moe.data.corpus import Loader

NEWEST = 4
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "<EOS_TOKEN>", "[SEP]")


class Rules(NamedTuple):
    """What the runner needs to know of one version.

    Attributes:
      marks_documents: Documents have the start and end tokens that a model declares.
      splits_by_content: A document's content or a dataset's split decides what is held out, and not its position.
      goes_on: A run that starts from another goes on through each part of the data from where that one was.
    """

    version: int
    marks_documents: bool = True
    splits_by_content: bool = True
    goes_on: bool = True

    @property
    def loader(self) -> type["Loader"]:
        if self.version == NEWEST:
            from moe.data.corpus import Loader

            return Loader
        from moe.data.versions.older import LOADERS

        return LOADERS[self.version]


RULES = {
    1: Rules(1, marks_documents=False, splits_by_content=False, goes_on=False),
    2: Rules(2, splits_by_content=False, goes_on=False),
    3: Rules(3),
    NEWEST: Rules(NEWEST),
}


def end_by_spelling(tokenizer: "Tokenizer | None") -> int | None:
    """Returns the end token of a run of version 1, which did not record it, and which had no start token."""
    ids = map(tokenizer.token_to_id, _ENDS) if tokenizer else ()
    return next((id_ for id_ in ids if id_ is not None), None)
