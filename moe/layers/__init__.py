"""The MoE layer and its parts: sorting and combining, the exchange between devices, and the experts."""
