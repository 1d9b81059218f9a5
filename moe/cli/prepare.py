"""Read and tokenise a config's data into the cache, on all cores, so that a job starts at once."""

import argparse

from moe.cli import shared
from moe.errors import warn
from moe.files import cache_folder
from moe.runtime import setup

USAGE = f"{shared.CONFIG_USAGE} [data.max_tokens=N]"
add_arguments = shared.add_config


def run(arguments: argparse.Namespace) -> int:
    given = shared.given_config(arguments)
    from moe.sources.dataset import remembering
    from moe.training import messages, planning
    from moe.training.resolving import resolve

    setup.keep_off_the_gpus()
    open_data = remembering()
    config = resolve(given, open_data=open_data)
    data = open_data(config)
    print("\n".join(messages.about_the_data(config, data)))
    for warning in planning.warnings_about(config, data):
        warn(warning)
    print(f"Prepared in {cache_folder() / 'data'}. A job needs the same data keys, and the same XDG_CACHE_HOME.")
    return 0
