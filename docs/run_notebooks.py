"""Runs the notebooks, or those that are named, and stores their outputs: `python docs/run_notebooks.py [FILE ...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat


def run(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        notebook = nbclient.execute(
            nbformat.read(path, as_version=4), cwd=folder, record_timing=False, coalesce_streams=True
        )
    for cell in notebook.cells:
        if cell.cell_type == "code":  # Progress bars go to stderr.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    path.write_text(nbformat.writes(notebook).replace(f"{folder}/", "") + "\n", encoding="utf-8")


if __name__ == "__main__":
    os.environ.pop("MPLBACKEND", None)
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        run(Path(name))
