"""`python scripts/train.py CONFIG [key=value ...]`, the same as `moe train`."""

import sys

from moe.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
