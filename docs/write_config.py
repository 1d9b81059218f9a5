"""Writes docs/config.md from the config's schema: `python docs/write_config.py`. `make docs` runs it too."""

import json
from pathlib import Path

from moe.config.schema import describe_keys

INTRODUCTION = """\
<!-- Written by `python docs/write_config.py` from moe/config/schema.py. Edit those two files, not this one. -->

# Config reference

A config is a YAML file with one level of nesting for each dot below. Keys that it leaves out keep their defaults, and
`key=value` on the command line overrides the file.

- `3e-4`, `1e3` and `10_000` are numbers. `null`, `none`, `None` and `~` are the same.
- Paths are relative to the working folder, and may start with `~`.
- Nothing is interpolated or evaluated. A value of the form `module:name` [names your own code](extending.md), which
  training imports.
- With [`init_from`](recovery.md#warm-starts), the `model` keys default to those of the source model. With
  [`branch_from`](recovery.md#branches), nearly all keys default to those of the run that you branch from.
- A file is limited to 1 MiB, 32 levels of nesting, and 10,000 values with its aliases expanded. A model is limited to
  4,096 layers.

| Key | Default | Meaning |
|---|---|---|
"""


def page():
    rows = (f"| `{key}` | `{json.dumps(default)}` | {text} |\n" for key, (default, text) in describe_keys().items())
    return INTRODUCTION + "".join(rows).replace('"', "")


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(page())
