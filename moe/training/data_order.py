"""Where a run is in each source of its data. One that starts from another goes on from where that one was."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from moe.config.schema import Config
from moe.data.corpus import Corpus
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


def held_out_warning(run: RunSource, config: Config, corpus: Corpus) -> str | None:
    """If the run that this one starts from chose what to hold out in another way."""
    theirs, ours = run.config.data, config.data
    hashes = run.run.manifest().get("data", {})
    is_as_before = hashes.get("sha256") == corpus.sha256 or hashes.get("held_out_sha256") == corpus.held_out.sha256
    if ours.val_path or is_as_before:
        return None
    if not (theirs.rules.keeps_sides and ours.rules.keeps_sides):
        cause = f"It has data.version={theirs.version}, and this run {ours.version}; before 3, position decided."
    elif theirs.val_path or theirs.val_fraction < ours.val_fraction:
        cause = "It held out a smaller share of its documents."
    else:
        return None
    return f"If it had some of this data, {run.folder} may have trained on what is held out here. {cause}"
