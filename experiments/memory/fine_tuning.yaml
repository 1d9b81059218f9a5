# LoRA beside training every weight, from the run that `make train` leaves in runs/tiny.
base: ../../configs/tiny_lora.yaml
run_dir: runs/fine_tuning
seeds: [0, 1, 2]
baseline: all weights

overrides:
  data.version: 2  # The held-out text of the figures in README.md.
  train: {eval_every: 50, sample_tokens: 0}
  checkpoint: {every: null, keep: 1, keep_best: false}

settings:
  all weights: {model.lora.rank: null}
  LoRA rank 8: {}
