"""What a training step would need on GPUs that are not there, read off the compiled program."""

import collections
import re
from typing import NamedTuple

import jax

from moe.config.building import build_mesh
from moe.config.parts import importing_late
from moe.config.schema import Config
from moe.diagnostics.deviceless import gpu_devices
from moe.diagnostics.hlo import Collective, bytes_moved, find_collectives
from moe.errors import UsageError, check_counts
from moe.model.cost import Cost, even_fill
from moe.runtime.chips import CHIPS, Chip
from moe.sources.dataset import OpenData
from moe.training import messages
from moe.training.building import build
from moe.training.planning import data_for_a_plan

# JAX takes this share of a card unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise, and it can be raised to about:
_DEFAULT_SHARE, _LARGEST_SHARE = 0.75, 0.92
_KERNEL = r"/(\w+)/(?:pallas_call|mpmd_map)|\"(__cudnn\$fmha\w*)\""


class Floor(NamedTuple):
    """The seconds that a step needs of each resource, at the card's published peaks. They may all overlap."""

    products: float
    memory: float
    links: float

    @classmethod
    def of(cls, chip: Chip, dtype: str, flops: float, moved_bytes: float, sent_bytes: float) -> "Floor":
        tflops = chip.bf16_tflops / (2 if dtype == "float32" else 1)  # Float32 is multiplied as TF32.
        memory, links = 1e9 * chip.memory_gb_per_second, 1e9 * chip.link_gb_per_second
        return cls(flops / (1e12 * tflops), moved_bytes / memory, sent_bytes / links)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {1e3 * seconds:,.1f}" for name, seconds in self._asdict().items())
        return f"Floor: no step takes under {1e3 * max(self):,.1f} ms at the card's published peaks ({parts})"


class Plan(NamedTuple):
    heading: list[str]
    cost: Cost
    state_bytes: int
    scratch_bytes: int
    card_bytes: int
    kernels: list[str]
    collectives: list[Collective]
    moved_bytes: int  # To and from one device's memory, in a step.
    floor: Floor
    advice: str
    hlo: str  # The optimized program.

    @property
    def fits(self) -> bool:
        return self.state_bytes + self.scratch_bytes <= _LARGEST_SHARE * self.card_bytes

    def _traffic(self) -> list[str]:
        groups = collections.defaultdict(list)
        for collective in self.collectives:
            groups[f"{collective.kind} over {' x '.join(collective.axes)}"].append(collective)
        totals = [(sum(c.bytes_sent for c in same), sum(c.runs for c in same), name) for name, same in groups.items()]
        lines = [f"  {sent / 2**20:>11,.1f} MiB in {runs} {name}" for sent, runs, name in sorted(totals, reverse=True)]
        heading = "Collectives, with what one device sends in a step under even routing:"
        return [heading, *lines] if lines else ["Collectives: none"]

    def __str__(self) -> str:
        total = self.state_bytes + self.scratch_bytes
        verdict = f"no. {self.advice}"
        if self.fits:
            verdict = "yes"
            if total > _DEFAULT_SHARE * self.card_bytes:
                verdict += f", with XLA_PYTHON_CLIENT_MEM_FRACTION={_LARGEST_SHARE}"
        return "\n".join(
            [
                *self.heading,
                f"Custom calls: {', '.join(self.kernels) or 'none'}",
                *self._traffic(),
                f"Memory traffic per device: {self.moved_bytes / 2**30:,.1f} GiB read and written in a step",
                str(self.floor),
                f"Parameters: {self.cost.parameters:,} in all, {self.cost.active_parameters:,} active per token",
                f"Memory per device: {total / 2**30:.2f} GiB of {self.card_bytes / 2**30:.0f} "
                f"({self.state_bytes / 2**30:.2f} weights and optimizer, {self.scratch_bytes / 2**30:.2f} temporaries)",
                f"Fits: {verdict}",
                "Compiled, not run: memory is approximate. On a GPU, cuDNN attention is used where it applies.",
            ]
        )


def plan(config: Config, chip: str, devices: int, open_data: OpenData = data_for_a_plan) -> Plan:
    check_counts(devices=devices)
    if config.model.attention == "cudnn":
        raise UsageError("model.attention=cudnn cannot be compiled without a GPU. Plan with model.attention=triton.")
    mesh = build_mesh(config.mesh, gpu_devices(chip, devices))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), importing_late(config):
        parts = build(config, "cuda", open_data)
        step, kernels = parts.step(config, mesh), parts.kernels("cuda")
        memory = step.memory()
        capacity, train = step.costliest_capacity, config.train
        fill = even_fill(parts.model.abstract, capacity, train.batch_size // train.microbatches, train.seq_len)
    hlo = step.compiled[capacity].as_text() or ""
    calls = (line for line in hlo.splitlines() if " custom-call(" in line)
    cost = parts.cost(config, capacity)
    collectives = find_collectives(hlo, mesh.shape, fill.exchange)
    flops = train.microbatches * cost.most_flops / mesh.size
    moved_bytes, sent_bytes = bytes_moved(hlo, *fill), sum(collective.bytes_sent for collective in collectives)
    return Plan(
        heading=messages.about_the_machine(config, mesh, kernels),
        cost=cost,
        state_bytes=memory.state,
        scratch_bytes=memory.scratch,
        card_bytes=CHIPS[chip].memory_gib << 30,
        kernels=sorted({"".join(name) for call in calls for name in re.findall(_KERNEL, call)}),
        collectives=collectives,
        moved_bytes=moved_bytes,
        floor=Floor.of(CHIPS[chip], config.model.dtype, flops, moved_bytes, sent_bytes),
        advice=messages.memory_advice(config),
        hlo=hlo,
    )
