"""What the Pallas Triton kernels of ragged dot and of the fused operation share."""
