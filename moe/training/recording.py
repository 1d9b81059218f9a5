"""Gathers what it takes to repeat a run: the command, the versions, and a copy of the user's own files."""

import collections
import datetime
import re
from importlib.machinery import ModuleSpec
from pathlib import Path

import jax

from moe.buckets.mirror import address
from moe.config import own_files, parts
from moe.config.keys import Tree
from moe.config.schema import Config
from moe.errors import warn
from moe.runs import provenance
from moe.runtime import processes, versions
from moe.training import own_inputs
from moe.training.start import Origin

Loaded = dict[str, own_files.Imported]
Modules = dict[Path, tuple[Path, bytes]]  # Each file and its source, by where Python would look for its copy.

_LARGEST_FILE = 1 << 20
# Narrower than `versions.SECRET`, so that it also suits modules, of which product_key.py is no secret.
_SECRET_FILE = re.compile(r"secret|credential|passw|api_?key|\.(env|pem)$|^id_(rsa|ecdsa|ed25519)|^\.", re.IGNORECASE)


def _may_be_secret(option: str, file: Path) -> bool:
    ending = rf"{versions.SECRET}(_file|_path|\.\w+)?$"
    return any(_SECRET_FILE.search(name) or re.search(ending, name) for name in (option, file.name))


def _own_modules(config: Config, loaded: Loaded) -> tuple[Modules, list[str]]:
    """Returns the user's modules that are loaded or that those import within functions, and any unreadable files."""
    unread = set()

    def read(spec: ModuleSpec) -> bytes:
        try:
            return loaded[spec.name].source if spec.name in loaded else own_files.on_disk(spec)
        except OSError:  # It lies in an archive, or is gone.
            unread.add(str(spec.origin))
            return b""

    names = [parts.module_of(name) for _, name in parts.imported_by_run(config)]
    names += [name for own in loaded.values() for name in own_files.imports(own.source, own.module.__package__)]
    with parts.working_folder_on_the_path():
        specs = own_files.reached_from(names, read).values()
    modules = [(spec.parent, Path(str(spec.origin)), read(spec)) for spec in specs if spec.origin not in unread]
    modules += [(own.module.__package__, Path(own.loader.path), own.source) for own in loaded.values()]
    found = {Path(*(package or "").split("."), file.name): (file.absolute(), text) for package, file, text in modules}
    return found, sorted(unread)


def _commits(modules: Modules) -> dict[str, str]:
    """Returns the commit of the working folder, and of each folder that the modules are imported from."""
    files = collections.defaultdict[Path, list[str]](list, {Path.cwd(): []})
    for place, (file, _) in modules.items():
        files[file.parents[len(place.parts) - 1] if file.match(str(place)) else file.parent].append(str(file))
    return {str(folder): commit for folder, own in files.items() if (commit := versions.commit(folder, own))}


class _Copy:
    """The files of a record, by their paths within it.

    Attributes:
      named: The path of the copy of each file that an option names.
      gaps: A sentence for each thing that the copy lacks.
    """

    def __init__(self, config: Config, modules: Modules, unread: list[str], loaded: Loaded) -> None:
        self.files = {provenance.REQUIREMENTS: versions.requirements().encode()}
        self.named: dict[str, str] = {}
        self.gaps: list[str] = []
        for place, (_, source) in modules.items():
            if _SECRET_FILE.search(place.name):
                self._lacks(str(place), "whose name suggests a secret")
            else:
                self.files[f"{provenance.CODE}/{place}"] = source
        own_inputs.map_options(self._add_named, config.model_dump(mode="json"))
        for file in unread:
            self._lacks(file, "which is no file that can be read")
        for name in parts.of_the_main_module(config) if "__main__" not in loaded else ():
            self._lacks(name, "since a notebook or a prompt has no file")
        for file in (own.loader.path for own in loaded.values() if own.is_edited):
            self.gaps.append(f"{file} was edited after its import, so the run's copy of it is not the code that ran.")
            warn(f"{self.gaps[-1]} Reload it, or restart Python.")

    def _lacks(self, name: str, reason: str) -> None:
        self.gaps.append(f"The run keeps no copy of {name}, {reason}.")
        processes.say(self.gaps[-1])

    def _add_named(self, option: str, value: str) -> str:
        if (file := own_inputs.path_in(value)) and file.is_file() and value not in self.named:
            if _may_be_secret(option, file):
                self._lacks(value, "whose name or option suggests a secret")
            elif file.stat().st_size > _LARGEST_FILE:
                self._lacks(value, f"which is over {_LARGEST_FILE >> 20} MiB")
            else:
                self.named[value] = f"files/{len(self.named) + 1}/{file.name}"
                self.files[self.named[value]] = file.read_bytes()
        return value


def record_start(config: Config, origin: Origin, step: int, *, resumed: bool) -> None:
    """Adds this start to the run's provenance."""
    if not processes.is_leader():
        return
    loaded, brief = own_files.imported(), versions.in_brief()
    modules, unread = _own_modules(config, loaded)
    copy = _Copy(config, modules, unread, loaded)
    keys: Tree = {"train.steps": config.train.steps}
    if origin.trunk is not None:
        keys["branch_from"] = address(origin.trunk.location)
    if origin.warm_start is not None:
        keys["init_from"] = address(origin.warm_start.source.location)
    start = provenance.Start(
        time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        step=step,
        resumed=resumed,
        command=versions.command(),
        working_folder=str(Path.cwd()),
        commit=brief["commit"],
        your_commits=_commits(modules),
        versions=brief["versions"],
        hardware=brief["hardware"],
        devices=jax.device_count(),
        processes=jax.process_count(),
        flags=versions.flags(),
        keys=keys,
        files=copy.named,
        gaps=copy.gaps,
    )
    provenance.add_start(origin.path, start, copy.files)
