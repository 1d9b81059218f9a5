"""Reading and tokenising a corpus, and batches of it."""

MAX_SOURCES = 64  # Of a mix, and of held-out sets.
