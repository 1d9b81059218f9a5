"""Names that have moved."""

from moe.data.readers import ARROW, PARQUET, TEXT, TOKENS, Reading
from moe.decompression import uncompressed

__all__ = ["ARROW", "PARQUET", "TEXT", "TOKENS", "Reading", "uncompressed"]
