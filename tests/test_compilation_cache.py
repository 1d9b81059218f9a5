"""The commands replace an entry of JAX's compilation cache that cannot be read."""

import sys

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from moe.runtime import compilation_cache

if sys.version_info < (3, 14):
    from backports.zstd import compress as compress_as_another_python
else:
    from zlib import compress as compress_as_another_python


@pytest.fixture
def folder(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    reset_cache()
    compilation_cache.turn_on()
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)
    reset_cache()


def run_anew():
    def triple(x):
        return 3 * x

    return jax.jit(triple)(2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "damage",
    [lambda entry: entry[:-9], lambda entry: b"", compress_as_another_python],
    ids=["cut", "empty", "another Python's"],
)
def test_an_unreadable_entry_is_replaced_by_one_that_is_used(folder, damage):
    run_anew()
    (entry,) = folder.glob("jit_triple*")
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    assert run_anew() == 6
    assert entry.read_bytes() != damaged

    events = []
    jax.monitoring.register_event_listener(listener := lambda event, **_: events.append(event))
    run_anew()
    jax.monitoring.unregister_event_listener(listener)
    assert "/jax/compilation_cache/cache_hits" in events
