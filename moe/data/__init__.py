"""Text as bytes, and batches of it."""
