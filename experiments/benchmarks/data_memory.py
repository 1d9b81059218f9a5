"""Peak memory and time for preparing a corpus, at several sizes: `python -m experiments.benchmarks.data_memory`."""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

from moe.data import finding
from moe.data.corpus import load_corpus


def write_corpus(path: Path, megabytes: int) -> None:
    """Writes the default corpus over and over, a speech to a line."""
    files = sorted(finding.default_folder().glob("*.txt"))
    lines = [json.dumps({"text": file.read_text(encoding="utf-8")}) + "\n" for file in files]
    with path.open("w") as corpus:
        for line in itertools.takewhile(lambda _: corpus.tell() < megabytes * 10**6, itertools.cycle(lines)):
            corpus.write(line)


def prepare(path: Path, tokenizer: str) -> str:
    start = time.perf_counter()
    corpus = load_corpus(str(path), 0.05, tokenizer=tokenizer)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
    return f"{len(corpus.train):,} training tokens, {time.perf_counter() - start:.0f} s, peak {peak:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizers", nargs="+", default=["bytes", "openai-community/gpt2"])
    arguments = parser.parse_args()
    for megabytes, tokenizer in itertools.product(arguments.megabytes, arguments.tokenizers):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
            os.environ["XDG_CACHE_HOME"], path = folder, Path(folder, "corpus.jsonl")
            write_corpus(path, megabytes)
            # A fresh process, so that the peak is this case's own.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"{megabytes:,} MB, {tokenizer}: {pool.apply(prepare, (path, tokenizer))}", flush=True)


if __name__ == "__main__":
    main()
