"""The cards that we can compile for, and measure against."""

from typing import NamedTuple


class Chip(NamedTuple):
    name: str
    compute_capability: int
    multiprocessors: int
    shared_memory_kib: int
    memory_gib: int
    bf16_tflops: int  # The maker's dense peak, for the SXM board.
    memory_gb_per_second: int
    link_gb_per_second: int  # Over NVLink, in one direction.


CHIPS = {
    "a100": Chip("NVIDIA A100-SXM4-80GB", 8, 108, 163, 80, 312, 2039, 300),
    "h100": Chip("NVIDIA H100 80GB HBM3", 9, 132, 227, 80, 989, 3350, 450),
    "h200": Chip("NVIDIA H200", 9, 132, 227, 140, 989, 4800, 450),
    "b200": Chip("NVIDIA B200", 10, 148, 227, 179, 2250, 8000, 900),
}
