# The study's model, at its medium size: 32 narrow experts, as four on each of 8 devices.
data:
  mix: {speeches: runs/capacity-text/speeches.jsonl, python: runs/capacity-text/python.jsonl}
  tokenizer: bpe
  bpe_size: 1024

model:
  d_model: 48
  num_layers: 3
  num_heads: 2
  qk_norm: per_head
  # With attention in the first block, seeds differ by more than the settings do.
  mixer: ["experiments.ideas.short_convolution:ShortConvolution", null, null]
  d_hidden: 128  # The dense model's: top_k times an expert's width, for equal active FLOPs.
  moe: {num_experts: 32, top_k: 4, d_hidden: 32, capacity_factor: null}

train:
  steps: 600
  batch_size: 32
  seq_len: 64
  log_every: 5  # Repacking and guests are worked out from the loads in these rows.
  log_blocks: false
  eval_every: null
  eval_tokens: 131_072
  sample_tokens: 0
optimizer: {learning_rate: 2e-2, schedule: cosine, warmup_steps: 50}
checkpoint: {every: null, keep: 1, keep_best: false}
