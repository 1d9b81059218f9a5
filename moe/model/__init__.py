"""A decoder transformer around the MoE layer."""
