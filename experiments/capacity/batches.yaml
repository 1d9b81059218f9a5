# The medium size of sweep.yaml with eight times the batch, at the rate that was tuned there. One seed shows the loads.
base: model.yaml
run_dir: runs/capacity-batches
seeds: [0]

overrides: {optimizer.learning_rate: 4e-2}
sizes:
  large batch: {train.batch_size: 256}

settings:
  balance loss: {}
  loss-free: {model.moe.balance_weight: 0, model.moe.router_options.bias_update_rate: 3e-3}
