# A byte-level model that trains on a laptop. These values are also the defaults; `moe train --help` lists every key.
seed: 0

model:
  d_model: 96
  num_layers: 2
  num_heads: 4
  moe:
    num_experts: 8
    top_k: 2
    d_hidden: 128
    capacity_factor: 1.25  # The field's usual one. null is dropless, which experiments/capacity advises.

train:
  steps: 900
  batch_size: 16
  seq_len: 128

optimizer:
  learning_rate: 6e-3
