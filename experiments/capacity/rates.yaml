# Chooses the rate of loss-free balancing for sweep.yaml, on seeds that the study does not use.
base: model.yaml
run_dir: runs/capacity-rates
seeds: [1000, 1001]
overrides: {model.moe.balance_weight: 0}
grid:
  model.moe.router_options.bias_update_rate: [3e-4, 1e-3, 3e-3, 1e-2]
