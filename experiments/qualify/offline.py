"""Qualifying a node that has JAX and no network: gather wheels elsewhere, then add the missing ones to its Python.

The Makefile runs this file before anything is installed, so it needs only the standard library and pip.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.parse
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "wheels"
_FOR_THE_TESTS = ["chex", "hypothesis", "pytest", "pytest-xdist"]
_THE_NODES_OWN = {"jax", "jaxlib"}  # They go with its CUDA plugin and its driver.
_PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]


def _requirements() -> list[str]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"] + _FOR_THE_TESTS


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _pip(*words: str | Path, failure: str) -> str:
    done = subprocess.run([*_PIP, *words], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(failure, file=sys.stderr)
        sys.exit(2)
    return done.stdout


def gather(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="make wheels ARGS=", description=f"Downloads into {WHEELS.name}/.")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="the node's; default: %(default)s")
    parser.add_argument("--machine", default=platform.machine(), help="the node's; default: %(default)s")
    parser.add_argument("--have", type=Path, metavar="FILE", help="its `pip list --format=freeze`, to leave those out")
    arguments = parser.parse_args(argv)
    try:
        listing = arguments.have.read_text("utf-8-sig") if arguments.have else ""
    except (OSError, UnicodeError) as error:
        parser.error(f"Cannot read --have {arguments.have}: {error}")
    versions = {_canonical(name): version for name, version in re.findall(r"(?m)^([\w.-]+)==(\S+)", listing)}
    if arguments.have and "jax" not in versions:
        parser.error(f"--have {arguments.have} has no line jax==VERSION. On the node, run pip list --format=freeze.")
    pins = [f"jax=={versions['jax']}"] if versions else []
    # Pip takes each of these as the exact version of glibc that a wheel was built for.
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    target = [f"--platform={system}_{arguments.machine}" for system in systems]
    target += [f"--python-version={arguments.python}", "--only-binary=:all:"]
    _pip("download", "--dest", WHEELS, *target, *_requirements(), *pins, failure="Pip could not gather the wheels.")
    for wheel in list(WHEELS.glob("*.whl")):
        if _canonical(wheel.name.partition("-")[0]) in {*_THE_NODES_OWN, *versions}:
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{WHEELS} has {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB. Copy the clone to the node, and make qualify.")


def qualify(argv: Sequence[str]) -> None:
    """Runs the stages, with the missing packages in a folder of their own. The node's Python stays as it is."""
    if not any(metadata.distributions(name="jax")):
        print(f"{sys.executable} has no JAX. Name the Python that has in PYTHON=, or remove {WHEELS}.", file=sys.stderr)
        sys.exit(2)
    install = "install", "--no-index", f"--find-links={WHEELS}"
    failure = f"{WHEELS} lacks what pip names above. Gather again, with this node's --python, and without --have."
    report = json.loads(_pip(*install, "--dry-run", "--report=-", *_requirements(), failure=failure))
    missing = [entry["download_info"]["url"] for entry in report["install"]]
    names = sorted(urllib.parse.unquote(url).rpartition("/")[2] for url in missing)
    folder = ROOT / ".venv-offline"
    mark = folder / "installed"
    if not mark.exists() or mark.read_text("utf-8").split() != names:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if missing:
            _pip(*install, "--no-deps", f"--target={folder}", *missing, failure=failure)
        mark.write_text("\n".join(names), "utf-8")
    path = os.pathsep.join(filter(None, [str(ROOT), str(folder), os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, "-m", "experiments.qualify", *argv], os.environ | {"PYTHONPATH": path})


if __name__ == "__main__":
    {"gather": gather, "qualify": qualify}[sys.argv[1]](sys.argv[2:])
