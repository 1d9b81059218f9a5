"""One run over several processes. With a single process, everything here does the obvious."""

import contextlib
import json
import os
import re
import sys
import uuid
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from moe.errors import UsageError
from moe.runtime import hardware, launchers

T = TypeVar("T")

HEARTBEAT_SECONDS = 20


def connect(coordinator: str | None, count: int | None, index: int | None, cluster: str | None) -> None:
    """Joins the other processes. Call it before JAX touches a device."""
    cards = None
    if cluster is not None:
        if (count, index) != (None, None):
            raise UsageError("--cluster sets --num-processes and --process-id. Give one or the others.")
        count, index, local_id = launchers.find_place(cluster)
        cards = launchers.own_cards(cluster, local_id, len(hardware.usable_cards()))
    if coordinator is None or count is None or index is None:
        raise UsageError("Several processes need --coordinator, with --cluster or --num-processes and --process-id.")
    if not (address := re.fullmatch(r"\S+:(\d+)", coordinator)) or not 0 < int(address[1]) < 1 << 16:
        raise UsageError(f"--coordinator {coordinator} must be HOST:PORT, the address of process 0.")
    if not 0 <= index < count:
        raise UsageError(f"--process-id must be at least 0 and below --num-processes; got {index} and {count}.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=cards,
        cluster_detection_method="deactivate",  # JAX's own can query outside services.
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def abandon(code: int) -> None:
    """Exits at once after a failure. The usual way out waits for the others, which are waiting for this process."""
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def is_leader() -> bool:
    return jax.process_index() == 0


def say(text: str) -> None:
    if is_leader():
        print(text, flush=True)


def gather(value: T) -> list[T]:
    """Returns every process's value, which must fit JSON. All of them wait here for each other."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    with jax.set_mesh(None):
        longest = multihost_utils.process_allgather(np.int32(len(text))).max()
        texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in texts]


def see_one_folder(folder: str | Path | None) -> bool:
    """Returns whether all processes see one folder. Equal paths do not prove that, so the leader leaves a mark."""
    with contextlib.ExitStack() as cleanup:
        name = f".mark-{uuid.uuid4().hex}"
        if folder and is_leader():
            with contextlib.suppress(OSError):
                Path(folder).mkdir(parents=True, exist_ok=True)
                Path(folder, name).touch()
                cleanup.callback(Path(folder, name).unlink)
        name = gather(name)[0]
        return all(gather(bool(folder) and Path(folder or "", name).exists()))
