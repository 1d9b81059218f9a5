# The reference is the run that `make train` leaves. The pairs prefer a sum in words over one in digits.
init_from: runs/tiny
data:
  source: experiments.ideas.dpo:pairs
  source_options: {path: experiments/ideas/dpo_pairs.jsonl}
model:
  moe: {capacity_factor: null}  # As the reference is evaluated, so that both start from the same losses.
train:
  objective: experiments.ideas.dpo:DPO
  objective_options: {reference: runs/tiny}
  seq_len: 32
  batch_size: 8
  epochs: 3
  log_every: 1
optimizer:
  learning_rate: 0.0003
  warmup_steps: 2
