"""The instructions of a compiled program, read from its HLO text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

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
