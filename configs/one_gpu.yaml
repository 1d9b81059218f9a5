# For one 80 GB card. The default corpus is far too small for it: set data.path, or see fineweb_one_gpu.yaml.
model:
  d_model: 1024
  num_layers: 12
  num_heads: 8
  num_kv_heads: 4
  qk_norm: per_head  # See experiments/recipes.
  dtype: bfloat16
  moe:
    num_experts: 16
    top_k: 2
    d_hidden: 2048
    capacity_factor: null  # A capacity evens out devices, and there is one. See experiments/capacity.

train:
  steps: 5000
  batch_size: 64  # The optimizer costs the same at any batch, so one that fills the card lowers its share.
  seq_len: 1024
  eval_every: 500
  eval_tokens: 2_097_152

optimizer:
  learning_rate: 5e-4
  warmup_steps: 250

checkpoint:
  every: 500
