"""Checks and measurements of the kernels on the hardware at hand, or on hardware that is only described."""
