"""What the Hopper kernels of ragged dot and of the fused operation share, in Pallas Mosaic GPU."""
