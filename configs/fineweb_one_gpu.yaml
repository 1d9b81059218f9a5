# one_gpu.yaml on FineWeb-Edu, with GPT-2's tokenizer and packed documents. Run `moe prepare` with it first.
data:
  path: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet
  tokenizer: openai-community/gpt2
  max_tokens: 2.5e9
  val_fraction: 0.001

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
  tokens: 2.5e9
  batch_size: 64  # The optimizer costs the same at any batch, so one that fills the card lowers its share.
  seq_len: 1024
  document_end: tokenizer
  eval_every: 500
  eval_tokens: 2_097_152

optimizer:
  learning_rate: 5e-4
  warmup_steps: 250

checkpoint:
  every: 500
