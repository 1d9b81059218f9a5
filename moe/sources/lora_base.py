"""The frozen weights of a LoRA run. Its checkpoints leave them out, so `run.json` says what and where they are."""

import hashlib
import json

from moe.config.schema import Config
from moe.errors import UsageError
from moe.model.interface import Model
from moe.runs.folder import RunFolder
from moe.sources.warm_start import WarmStart


def describe(base: WarmStart) -> dict[str, str]:
    digest = hashlib.sha256(json.dumps(base.source.identity, sort_keys=True).encode()).hexdigest()
    return {"location": base.source.location, "sha256": digest}


def find(folder: RunFolder, config: Config, model: Model) -> WarmStart:
    """The run's own copy, where it first found them, or `init_from`. If that key has changed, only there."""
    recorded = folder.lineage().get("base", {})
    locations = [config.init_from]
    if config.init_from == folder.config().init_from:
        own = str(folder.base) if folder.base.exists() else None
        locations = [own, recorded.get("location"), config.init_from]
    problems = []
    for location in dict.fromkeys(filter(None, locations)):
        try:
            base = WarmStart(config.model_copy(update={"init_from": location}), model, folder.tokenizer_file)
            if describe(base)["sha256"] == recorded.get("sha256"):
                return base
            problems.append(f"{location} holds other weights now.")
        except UsageError as error:
            problems.append(str(error).removeprefix("init_from: "))
    raise UsageError(
        f"{folder.path} holds adapters, and the weights under them are not found. {' '.join(problems)} "
        "If they have moved, set init_from to the new place: in the command, or in the run's config.yaml."
    )
