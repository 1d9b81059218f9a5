"""Reads a compiled program from its HLO text: its instructions, its collectives and its memory traffic."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from moe.layers import guests, rounds

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_CALLEES = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_CONTROL_FLOW = ("while", "call", "conditional", "async-start")


class Instruction(NamedTuple):
    name: str
    shapes: list[str]  # Of its results, such as "bf16[4,512]".
    operation: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(map(size_in_bytes, self.shapes))

    @property
    def scopes(self) -> list[str]:
        """The names that JAX traced it under, outermost first."""
        name = re.search(r'op_name="([^"]*)"', self.attributes)
        return re.findall(r"\w+", name[1]) if name else []

    def sends_guests(self, computation: "Computation") -> bool:
        """Returns whether it exchanges guests. XLA keeps no name on an exchange, so this asks its output buffer."""
        return self.operation.startswith("ragged-all-to-all") and guests.SCOPE in computation[self.operands[1]].scopes

    def exchanged_bytes(self, computation: "Computation", exchange_fill: float) -> float:
        """Returns a ragged all-to-all's load: its smaller buffer, which rows fill by `exchange_fill`, guests wholly."""
        smaller = min(computation[name].bytes for name in self.operands[:2])
        return smaller if self.sends_guests(computation) else exchange_fill * smaller

    @property
    def callees(self) -> list[str]:
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))


Computation = dict[str, Instruction]  # By name, in the order that they run.


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def size_in_bytes(shape: str) -> int:
    dtype, _, sizes = shape.partition("[")
    bits = (numbers(dtype) or [8])[0]
    return math.prod(numbers(sizes)) * bits // 8


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = collections.defaultdict(dict)
        current = self._entry = ""
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = header[2]
                self._entry = current if header[1] else self._entry
            elif found := _INSTRUCTION.match(line):
                name, shape, operation, operands, attributes = found.groups()
                shapes = re.findall(r"\w+\[[\d,]*\]", shape)
                instruction = Instruction(name, shapes, operation, _NAME.findall(operands), attributes)
                self.computations[current][name] = instruction

    def walk(self, name: str | None = None, runs: int = 1) -> Iterator[tuple[Instruction, Computation, int]]:
        """Yields each instruction outside fusions, its computation, and how often it runs.

        Rounds after the first are left out, since even routing needs none. Any other loop whose length depends on the
        data counts once, and so does every branch.
        """
        computation = self.computations[name or self._entry]
        for instruction in computation.values():
            if instruction.operation == "while" and rounds.SCOPE in instruction.scopes:
                continue
            if instruction.operation in _CONTROL_FLOW:
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                for callee in instruction.callees:
                    yield from self.walk(callee, runs * (int(trips[1]) if trips else 1))
            # The end of an asynchronous operation does no work of its own.
            elif not instruction.operation.endswith(("-done", "-update")):
                yield instruction, computation, runs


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


# Memory traffic: a kernel reads each operand once and writes each result once, so nothing stays in cache between
# kernels, and all does within one. Slices and gathers read what they pick, and updates in place touch
# only the update.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}
_PICKS = ("gather", "slice", "dynamic-slice")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}
_CACHE_BYTES = 50 << 20  # An H100's L2. A gather from anything smaller fetches no row twice.


def _written(instruction: Instruction, body: Computation) -> int:
    if instruction.operation in ("tuple", "bitcast"):
        return sum(_written(body[name], body) for name in instruction.operands)
    if instruction.operation in _UPDATE_OPERAND:
        return body[instruction.operands[_UPDATE_OPERAND[instruction.operation]]].bytes
    return instruction.bytes


def _read(root: Instruction, body: Computation) -> float:
    # For each array, the share of it that each slice or gather takes. The key None stands for plain uses.
    uses: dict[str, dict[str | None, float]] = collections.defaultdict(dict, {root.name: {None: 1.0}})
    total = 0.0
    for instruction in reversed(body.values()):
        own = uses[instruction.name]
        share = sum(own.values())
        if instruction.operation == "parameter":
            is_gathered = any(use and body[use].operation == "gather" for use in own)
            total += instruction.bytes * (share if is_gathered and instruction.bytes > _CACHE_BYTES else min(share, 1))
        for position, name in enumerate(instruction.operands):
            passed = own
            if position == 0 and instruction.operation in _PICKS:
                passed = {instruction.name: share * instruction.bytes / max(body[name].bytes, 1)}
            elif position == 0 and instruction.operation in _UPDATE_OPERAND:
                passed = {}
            for use, part in passed.items():
                uses[name][use] = max(part, uses[name].get(use, 0))
    return total


def _moved(instruction: Instruction, computation: Computation, module: Module, exchange_fill: float) -> float:
    if instruction.operation in _FREE or '"AllocateBuffer"' in instruction.attributes:
        return 0
    if instruction.operation == "fusion":
        body = module.computations[instruction.callees[0]]
        root = next(reversed(body.values()))
        return _read(root, body) + _written(root, body)
    if instruction.operation.startswith("ragged-all-to-all"):
        return 2 * instruction.exchanged_bytes(computation, exchange_fill)
    read = sum(computation[name].bytes for name in set(instruction.operands))
    if "__cublas" in instruction.attributes:  # Its second result is scratch space.
        return read + size_in_bytes(instruction.shapes[0])
    return read + instruction.bytes


def bytes_moved(hlo: str, exchange_fill: float = 1, experts_fill: float = 1) -> int:
    """Returns the bytes read and written. A ragged all-to-all counts as `exchange_fill` times its smaller buffer.

    The experts' kernels, which skip dead rows, count as `experts_fill` times theirs. Any other kernel's are full.
    """
    module, total = Module(hlo), 0.0
    for step, within, runs in module.walk():
        skips_dead_rows = step.operation == "custom-call" and "experts" in step.scopes
        total += runs * _moved(step, within, module, exchange_fill) * (experts_fill if skips_dead_rows else 1)
    return round(total)
