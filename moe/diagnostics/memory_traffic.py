"""The bytes that a compiled program reads from device memory and writes to it.

A kernel reads each operand once and writes each result once, so nothing stays in cache between kernels, and everything
does within one. Slices and gathers read what they pick, and updates in position touch only the update.
"""

import collections

from moe.diagnostics.hlo import Computation, Instruction, Module, size_in_bytes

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
