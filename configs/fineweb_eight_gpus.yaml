# eight_gpus.yaml on FineWeb-Edu, with GPT-2's tokenizer and packed documents. Run `moe prepare` with it first.
data:
  path: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT/*.parquet
  tokenizer: openai-community/gpt2
  max_tokens: 2e10
  val_fraction: 0.0005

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
  tokens: 2e10
  batch_size: 128
  seq_len: 2048
  document_end: tokenizer
  eval_every: 1000
  eval_tokens: 8_388_608

optimizer:
  learning_rate: 4e-4
  warmup_steps: 500

checkpoint:
  every: 1000

mesh:
  expert: 8
