from moe.ops.tuning import CANDIDATES

__all__ = ["CANDIDATES"]
