"""Where a run is in each source of its data. One that starts from another goes on from where that one was."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from moe.data.sampler import Source, times_drawn
from moe.runs.folder import Place
from moe.sources.source import RunSource


def windows_drawn(run: RunSource) -> dict[str, int]:
    """By the hash of each source, up to the run's step. The runs before it count too."""
    places = run.run.lineage().get("places", [])
    in_use = [place for place in places if Fraction(place["share"])]
    draws = run.step * run.config.train.batch_size if in_use else 0
    counts = times_drawn([Fraction(place["share"]) for place in in_use], draws)
    drawn = {place["sha256"]: place["offset"] for place in places}
    return drawn | {place["sha256"]: place["offset"] + count for place, count in zip(in_use, counts, strict=True)}


def places_after(drawn: Mapping[str, int], sources: Sequence[Source], draws: int) -> list[Place]:
    """For a run whose count of draws begins at `draws`. A source that it lacks keeps its place for a later run."""
    counts = times_drawn([source.share for source in sources], draws)
    places = [
        Place(sha256=source.sha256, share=str(source.share), offset=drawn.get(source.sha256, 0) - count)
        for source, count in zip(sources, counts, strict=True)
    ]
    resting = sorted(drawn.keys() - {source.sha256 for source in sources})
    return places + [Place(sha256=sha256, share="0", offset=drawn[sha256]) for sha256 in resting]


def placed(sources: Sequence[Source], places: Sequence[Place]) -> list[Source]:
    """A run of an earlier data version has no places."""
    if not places:
        return list(sources)
    return [source._replace(offset=place["offset"]) for source, place in zip(sources, places, strict=False)]
