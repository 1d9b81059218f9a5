"""JAX's cache of compiled programs on disk."""

import os
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache as jax_cache
from jax.experimental.compilation_cache import compilation_cache

from moe.errors import UsageError, warn
from moe.files import cache_folder
from moe.runtime import processes

_read = jax_cache.get_executable_and_time


def _folder() -> str | None:
    return jax.config.values["jax_compilation_cache_dir"]


def _read_or_delete(key: str, *arguments: Any, **options: Any) -> tuple[Any, int | None]:
    """Reads an entry, and deletes it if it is cut short or was compressed by a Python on the other side of 3.14.

    JAX never overwrites an entry, so it would compile that program and warn in every run.
    """
    try:
        return _read(key, *arguments, **options)
    except OSError:  # The storage failed, and the entry may be whole.
        raise
    except Exception as error:  # Each compressor has an error of its own.
        epath.Path(_folder() or "", f"{key}-cache").unlink(missing_ok=True)
        if isinstance(error, jax.errors.JaxRuntimeError):  # XLA could not load it, and JAX's warning says why.
            raise
        return None, None


def turn_on() -> None:
    """Turns JAX's cache of compiled programs on, for a command."""
    jax_cache.get_executable_and_time = _read_or_delete  # type: ignore[assignment]
    if not _folder():
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX keeps only what took a second, and a run has dozens of programs that take a little less.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _is_safe(folder: str | None) -> bool:
    """Returns whether all processes find the same programs. If only one does, the others wait for it to compile.

    Every process must call this, with its own folder or None.
    """
    folders = processes.gather(folder)
    is_one_bucket = len(set(folders)) == 1 and "://" in (folder or "")
    return not any(folders) or is_one_bucket or processes.see_one_folder(folder)


def _folder_in_use() -> str | None:
    return _folder() if jax.config.values["jax_enable_compilation_cache"] else None


def check_shared() -> None:
    """Refuses a cache that only some processes see. A call from Python leaves JAX's settings as they are."""
    if jax.process_count() > 1 and not _is_safe(_folder_in_use()):
        raise UsageError(
            "Not all processes see the same compilation cache, which can make them hang. "
            "Put JAX_COMPILATION_CACHE_DIR on a shared file system, or unset it."
        )


def turn_off_unless_shared() -> None:
    """Turns a command's cache off, before anything is compiled, if only some processes see it."""
    if jax.process_count() == 1:
        return
    was_on = jax.config.values["jax_enable_compilation_cache"]
    folder = _folder_in_use()
    jax.config.update("jax_enable_compilation_cache", False)
    if _is_safe(folder):
        jax.config.update("jax_enable_compilation_cache", was_on)
    elif processes.is_leader():
        warn("The compilation cache is off, since not all processes see the same one. Share XDG_CACHE_HOME to use it.")
    compilation_cache.reset_cache()  # JAX reads its settings once.
