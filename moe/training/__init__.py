"""The trainer: its config, step, loop and run folder."""
