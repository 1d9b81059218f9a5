"""Trains a run again from what it kept, and warns of each way in which the two may differ."""

import sys
from collections.abc import Iterator

import jax

from moe.config import parts
from moe.config.loading import to_config
from moe.config.overrides import Changes, with_keys
from moe.config.schema import Config
from moe.errors import UsageError, first_of, warn
from moe.runs import provenance
from moe.runs.folder import RunFolder
from moe.runtime import versions
from moe.training import own_inputs
from moe.training.start import Origin


class Repeat:
    """A run that is to be repeated. Making it puts the run's copy of its code first on the path.

    Attributes:
      config: That of the run's first start, with the copies of the files that its options name, and the changes.
    """

    def __init__(self, run: str, changes: Changes) -> None:
        self._run = RunFolder(run)
        self._stored = self._run.config()
        if (first := provenance.first_start(self._run.path)) is None:
            raise UsageError(f"{run} has no record of how it was trained. Give its config.yaml to moe train.")
        self._record, self._start = first
        code = self._record / provenance.CODE
        keys = self._stored.model_dump(mode="json")
        if day := self._run.lineage().get("day"):
            keys["data"]["date"] = day
        copies = {name: str(self._record / copy) for name, copy in self._start["files"].items()}
        keys = own_inputs.map_options(lambda _, value: copies.get(value, value), keys)
        self.config: Config = to_config(with_keys(with_keys(keys, self._start["keys"].items()), changes))

        if names := parts.of_the_main_module(self.config) + ["optimizer="] * ("optimizer" in self._run.lineage()):
            raise UsageError(
                f"{run} got {names[0]} from a script or notebook, so run that again with another run_dir. "
                f"A script's copy is in {code}."
            )
        # The stored run_dir of a run that was copied names the original.
        is_stored = self.config.run_dir == self._stored.run_dir
        if is_stored or RunFolder(str(self.config.run_dir)).path.resolve() == self._run.path.resolve():
            raise UsageError("Give the new run a folder of its own, as run_dir=FOLDER.")
        sys.path.insert(0, str(code))

    def warn_of_differences(self, origin: Origin) -> None:
        for difference in (*self._start["gaps"], *self._differences(origin)):
            warn(difference)

    def _differences(self, origin: Origin) -> Iterator[str]:
        start, brief = self._start, versions.in_brief()
        if start["versions"] != brief["versions"]:
            requirements = self._record / provenance.REQUIREMENTS
            yield f"The run had {start['versions']}. To get its packages: pip install -r {requirements}"
        then = {"commit": start["commit"], "hardware": start["hardware"], "devices": start["devices"], **start["flags"]}
        now = {**brief, "devices": jax.device_count(), **versions.flags()}
        for name in then | versions.flags():
            if then.get(name) != now.get(name):
                yield f"{name} was {then.get(name, 'not set')} in the run, and is {now.get(name, 'not set')} here."
        if self._run.manifest()["data"] != origin.data.hashes:
            yield f"The data is not the run's, which began in {start['working_folder']}."
        if edited := own_inputs.edited_since(self._run, own_inputs.digests(self.config)):
            yield f"{first_of(edited)} is not as it was in the run."
        if start["keys"]["train.steps"] == self.config.train.steps != (steps := self._stored.train.steps):
            yield f"This repeats the run as it began. To go on as it did, add train.steps={steps} afterwards."
