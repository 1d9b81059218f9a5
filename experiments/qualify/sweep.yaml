# Shows that a sweep works on this machine. One seed of so small a model says little about capacity.
base: ../../configs/tiny.yaml
seeds: [0]

overrides:
  model: {d_model: 256, dtype: bfloat16, moe.d_hidden: 256}
  train: {steps: 300, seq_len: 256, eval_every: null, eval_tokens: 65536, sample_tokens: 0}
  optimizer.learning_rate: 0.003

settings:
  factor 0.75: {model.moe.capacity_factor: 0.75}
  dropless: {model.moe.capacity_factor: null}
