"""Where a run's documents begin and end."""

from jaxtyping import Int

from moe.config.schema import Config
from moe.data import sampler
from moe.data.markers import Markers
from moe.data.sampler import Ids


def markers_of(config: Config) -> Markers:
    """Of a resolved config."""
    start, end = config.data.start_token, config.data.end_token
    return Markers(start if isinstance(start, int) else None, end if isinstance(end, int) else None)


def segment_ids(config: Config, tokens: Int[Ids, "batch seq"]) -> Int[Ids, "batch seq"] | None:
    """From 0, if attention starts anew with each document.

    Where no start token follows an end, the end is what a document's first token is predicted from. So it belongs to
    that document, as it does in evaluation.
    """
    boundary = config.train.document_end
    if not isinstance(boundary, int):
        return None
    opens = config.data.rules.marks_documents and boundary == markers_of(config).before
    return sampler.segment_ids(tokens, boundary, opens=opens)
