"""Arrays in, arrays out: the primitives under the layers."""

from moe.ops.all_to_all import ragged_all_to_all
from moe.ops.dot import ragged_dot

__all__ = ["ragged_all_to_all", "ragged_dot"]
