"""Forward-plus-backward speed and memory, beside the peers. Run `python -m experiments.benchmarks --help`."""
