"""The collectives of a compiled program, read from its HLO text."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from moe.diagnostics.hlo import Module, numbers, size_in_bytes

# What one of n devices sends, in units of its input, with the usual ring or pairwise algorithm.
_SENT = {
    "all-gather": lambda n: n - 1,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]  # Those of the mesh that it crosses.
    inputs: list[str]  # Such as "bf16[4,512]".
    runs: int  # In one step. A loop whose length depends on the data counts once.
    bytes_sent: float  # By one device, over all runs.


def _device_order(text: str, count: int) -> np.ndarray:
    """Reads device ids from a list, or from XLA's short form `[2,4]T(1,0)`: count up, reshape and transpose."""
    if not (short := re.match(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text)):
        return np.array(numbers(text) or range(count))
    order = np.arange(count).reshape(numbers(short[1]))
    return (order.transpose(numbers(short[2])) if short[2] else order).ravel()


def _first_group(attributes: str, count: int) -> list[int]:
    """Returns the first group of devices that take part. XLA has three ways to write it."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)\}", attributes):
        return numbers(listed[1])
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", attributes):
        return _device_order(iota[2], count)[: int(iota[1])].tolist()
    if named := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes):
        sizes = {axis: int(size) for axis, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        index = {axis: [0] for axis in sizes}
        for axis, outer, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", named[3]):
            part = int(size or sizes[axis])
            index[axis] = [i + j * sizes[axis] // (int(outer or 1) * part) for i in index[axis] for j in range(part)]
        devices = _device_order(named[2] or "", count).reshape(list(sizes.values()))
        return devices[np.ix_(*index.values())].ravel().tolist()
    return list(range(count))


def find_collectives(hlo: str, mesh_shape: Mapping[str, int], exchange_fill: float = 1) -> list[Collective]:
    """Returns a program's collectives. A ragged all-to-all counts as `exchange_fill` times its smaller buffer."""
    found = []
    for instruction, computation, runs in Module(hlo).walk():
        if (kind := instruction.operation.removesuffix("-start")) not in _SENT:
            continue
        inputs = [shape for operand in instruction.operands for shape in computation[operand].shapes]
        group = _first_group(instruction.attributes, math.prod(mesh_shape.values()))
        coordinates = np.unravel_index(group, list(mesh_shape.values()))
        axes = tuple(axis for axis, along in zip(mesh_shape, coordinates, strict=True) if np.ptp(along))
        size: float = sum(map(size_in_bytes, inputs))
        if kind == "ragged-all-to-all":
            size = instruction.exchanged_bytes(computation, exchange_fill)
        sent = size * _SENT[kind](len(group)) * runs
        if instruction.sends_guests(computation):
            kind = f"{kind} of guests"
        found.append(Collective(kind, axes, inputs, runs, sent))
    return found
