# The dropless model of sweep.yaml with one guest on each of 8 devices, at the rates that were tuned there.
base: model.yaml
run_dir: runs/capacity-guests
seeds: [0, 1, 2]

overrides: {optimizer.learning_rate: 0.04}

sizes:
  small: {model: {d_model: 32, d_hidden: 96, moe.d_hidden: 24}, train.steps: 280}
  medium: {model: {d_model: 56, d_hidden: 160, moe.d_hidden: 40}, train.steps: 850}
  large: {model: {d_model: 96, d_hidden: 256, moe.d_hidden: 64}, train.steps: 2200, optimizer.learning_rate: 0.01}

settings:
  dropless, one guest: {model.moe.guest_experts: 1}
