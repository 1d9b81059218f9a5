# For one host with eight 80 GB cards, eight experts on each. Set data.path, or see fineweb_eight_gpus.yaml.
# On smaller cards, set model.remat=selective, or true.
model:
  d_model: 2048
  num_layers: 12
  num_heads: 16
  num_kv_heads: 4
  qk_norm: per_head  # See experiments/recipes.
  dtype: bfloat16
  moe:
    num_experts: 64
    top_k: 4
    d_hidden: 1024
    capacity_factor: null
    guest_experts: 1  # Busy cards lend an expert to idle ones, so none waits for another. See docs/scaling.md.

train:
  steps: 10_000
  batch_size: 128
  seq_len: 2048
  eval_every: 1000
  eval_tokens: 8_388_608

optimizer:
  learning_rate: 4e-4
  warmup_steps: 500

checkpoint:
  every: 1000

mesh:
  expert: 8
