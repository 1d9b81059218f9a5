# What each way of saving memory costs.
base: ../../configs/tiny.yaml
run_dir: runs/memory
seeds: [0, 1, 2]
baseline: AdamW

overrides:
  data.version: 2  # The held-out text of the figures in README.md.
  train: {eval_every: 150, eval_tokens: 131_072, sample_tokens: 0}
  checkpoint: {every: null, keep: 1, keep_best: false}

settings:
  AdamW: {}
  Muon: {optimizer: {name: muon, learning_rate: 0.03}}
  CAME: {optimizer: {name: came, b3: 0.9}}
  Adafactor: {optimizer: {name: adafactor}}
  LOMO: {optimizer: {name: lomo, learning_rate: 2.0, weight_decay: 0}}
  tensor train:
    model.moe.experts: tensor_train
    model.moe.experts_options: {rank: 32, size_weight: 0.02, compression: 4, steer_steps: [200, 400]}
  # The plain way to a quarter of the experts' parameters.
  narrow experts: {model.moe.d_hidden: 32}
