"""A process's place in a job, and its GPUs, from the variables of Slurm or MPI."""

import os
import re
from typing import NamedTuple

from moe.errors import UsageError, counted, warn

# The variables in which a launcher gives the count of processes, this one's id, and its id on its host.
LAUNCHERS = {
    "slurm": [("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")],
    "mpi": [
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ],
}


class Place(NamedTuple):
    processes: int
    process_id: int
    local_id: int


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def find_place(launcher: str) -> Place:
    for variables in LAUNCHERS[launcher]:
        numbers = [number for number in map(_number, variables) if number is not None]
        if len(numbers) == len(variables):
            return Place(*numbers)
    start = "srun" if launcher == "slurm" else "mpirun"
    raise UsageError(f"--cluster {launcher} needs {', '.join(LAUNCHERS[launcher][0])}. Start the command with {start}.")


def _processes_on_this_host(launcher: str) -> int | None:
    if launcher == "mpi":
        return _number("OMPI_COMM_WORLD_LOCAL_SIZE") or _number("MPI_LOCALNRANKS")
    # Slurm writes "8(x2),4" for 8, 8 and 4.
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    by_host = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    return dict(enumerate(by_host)).get(_number("SLURM_NODEID") or 0)


def own_cards(launcher: str, local_id: int, visible: int) -> list[int]:
    """Returns which of the `visible` cards this process takes."""
    if not visible:  # There are none, or they could not be counted.
        return [local_id]
    # Slurm numbers the cards that it binds to a process from 0, whatever that one's id is. It may write "a100:2".
    is_bound = launcher == "slurm" and os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(visible)
    if visible == 1 or is_bound:
        return list(range(visible))
    neighbours = _processes_on_this_host(launcher)
    share = visible // (neighbours or visible)
    if (local_id + 1) * share > visible or not share:
        raise UsageError(
            f"--cluster {launcher}: this host has more processes than the {visible} GPUs that each sees. "
            "Start at most one for each GPU."
        )
    if local_id == 0 and neighbours is None:
        warn(f"The launcher does not say how many processes share these {visible} GPUs, so each takes one.")
    elif local_id == 0 and neighbours and (idle := visible % neighbours):
        warn(f"{counted(idle, 'GPU')} of {visible} on this host will idle, since it has {neighbours} processes.")
    return list(range(local_id * share, (local_id + 1) * share))
