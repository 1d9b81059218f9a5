# OLMoE-1B-7B's sizes: 7 billion parameters, 1.3 billion active. For 8 cards of 80 GB as it stands, and for 64 with
# mesh.fsdp=8. There, raise the batch too, since a guest needs about 10,000 tokens on each card. Set data.path.
data:
  tokenizer: openai-community/gpt2

model:
  vocab_size: 50304
  d_model: 2048
  num_layers: 16
  num_heads: 16
  dtype: bfloat16
  remat: true
  moe:
    num_experts: 64
    top_k: 8
    d_hidden: 1024
    capacity_factor: null
    guest_experts: 1  # Busy cards lend an expert to idle ones, so none waits for another. See docs/scaling.md.

train:
  steps: 50_000
  batch_size: 128
  seq_len: 4096
  microbatches: 2
  eval_every: 1000
  eval_tokens: 8_388_608

optimizer:
  learning_rate: 4e-4
  warmup_steps: 2000

checkpoint:
  every: 1000

mesh:
  expert: 8
