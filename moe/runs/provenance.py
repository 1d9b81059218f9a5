"""A run's `provenance` folder, which has a numbered folder for each time that training started or resumed."""

import importlib.util
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, cast

from moe.config import own_code, parts
from moe.config.keys import Tree
from moe.config.schema import ModelConfig
from moe.errors import UsageError, first_of, warn
from moe.files import read_json, write_json

CODE, REQUIREMENTS = "code", "requirements.txt"
_FOLDER, _START = "provenance", "start.json"


class Start(TypedDict):
    """What `start.json` holds."""

    time: str
    step: int  # The steps that were done before.
    resumed: bool
    command: str
    working_folder: str
    commit: str  # Ours.
    your_commits: dict[str, str]  # By folder.
    versions: str
    hardware: str
    devices: int
    processes: int
    flags: dict[str, str]
    keys: Tree  # Those that a resume may change in config.yaml, with the very checkpoint that the run began from.
    files: dict[str, str]  # The copy of each file that an option names.
    gaps: list[str]  # A sentence for each thing that the copy lacks.


def add_start(run: Path, start: Start, files: Mapping[str, bytes]) -> None:
    """Writes a record, with `files` by their paths within it. It takes a new folder, and so overwrites nothing."""
    records = run / _FOLDER
    if records.exists() and not records.is_dir():
        raise UsageError(f"{records} is in the way of the run's record of its versions and code. Move it elsewhere.")
    folder = next(own for number in itertools.count(1) if not (own := records / str(number)).exists())
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    write_json(folder / _START, dict(start))  # Last, since it makes the record count.


def first_start(run: Path) -> tuple[Path, Start] | None:
    """Returns the record of the start that the run's steps go back to, and its folder. Older runs have none."""
    folders = [file.parent for file in run.absolute().glob(f"{_FOLDER}/*/{_START}") if file.parent.name.isdecimal()]
    folders.sort(key=lambda folder: int(folder.name))
    starts = [(folder, cast(Start, read_json(folder / _START))) for folder in folders]
    anew = [(folder, start) for folder, start in starts if not start.get("resumed")]
    return anew[-1] if anew else next(iter(starts), None)


_lent: list[Path] = []  # The copies that are on `sys.path`.


def _modules_in(code: Path) -> dict[Path, bytes]:
    return {file.relative_to(code): file.read_bytes() for file in code.rglob("*.py")}


def _warn_of_edits(run: Path, model: ModelConfig, package: str, code: Path) -> None:
    imported = [own for own in parts.imported_parts(model) if parts.module_of(own[1]).partition(".")[0] == package]
    before, now = read_json(run / "run.json").get("code", {}), own_code.digests(imported)
    if edited := [name for name in now if name in before and own_code.differ(before[name], now[name])]:
        warn(
            f"{first_of(edited)} has changed since the run was trained, so this may be another model. "
            f"To use the run's copy, set PYTHONPATH={code}"
        )


def lend_code(run: Path, model: ModelConfig) -> None:
    """Puts a trusted run's copy of its code last on the path, if its model names a module that is nowhere else.

    The copy stays there, since a model may import more when it is called.
    """
    wanted = {parts.module_of(name).partition(".")[0] for _, name in parts.imported_parts(model)} - {"__main__", ""}
    if not wanted or (first := first_start(run)) is None:
        return
    code = first[0] / CODE
    for name in sorted(wanted):
        with parts.working_folder_on_the_path():
            try:
                spec = importlib.util.find_spec(name)
            except ValueError:  # The program made the module itself.
                continue
        if spec is None and {code / name, code / f"{name}.py"} & {*code.glob("*")}:
            warn(f"The module {name} is not found, so the run's copy in {code} is imported.")
            sys.path.append(str(code))
            _lent.append(code)
        elif spec is not None:
            place = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent
            if place in _lent and _modules_in(place) != _modules_in(code):
                raise UsageError(
                    f"The module {name} comes from another run's copy, {place}, and {run} has other code. "
                    "Load it in a new process."
                )
            _warn_of_edits(run, model, name, code)
