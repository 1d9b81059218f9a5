# Ways to even out the devices, on mixed text. The arms that move experts need no runs of their own: see README.md.
base: model.yaml
run_dir: runs/capacity
seeds: [0, 1, 2, 3, 4]
baseline: balance loss
cost: busiest_flops

sizes:
  small:
    model: {d_model: 32, num_layers: 2, d_hidden: 96, moe.d_hidden: 24}
    model.mixer: [&convolution "experiments.ideas.short_convolution:ShortConvolution", null]
    train.steps: 250
  medium:
    model: {d_model: 48, num_layers: 3, d_hidden: 128, moe.d_hidden: 32}
    model.mixer: [*convolution, null, null]
    train.steps: 600
  large:
    model: {d_model: 64, num_layers: 4, d_hidden: 192, moe.d_hidden: 48}
    model.mixer: [*convolution, null, null, null]
    train.steps: 1400

tune: {optimizer.learning_rate: [1e-2, 2e-2, 4e-2]}

settings:
  # Steering the router.
  balance loss: {}
  loss-free: &loss_free {model.moe.balance_weight: 0, model.moe.router_options.bias_update_rate: 3e-3}
  quantile:
    model.moe: {balance_weight: 0, router_options: {quantile_balancing: true, quantile_decay: 0.5}}
    sizes: [medium]
  threshold: {model.moe.router: threshold, sizes: [medium]}
  by device: {model.moe: {capacity_pool: 4, pool_balance_weight: 0.1}, sizes: [medium]}

  # Dropping, for each expert within each device's tokens.
  position 1.0: {model.moe: &own {drop: position, capacity_factor: 1.0, sequences_per_group: 4}, sizes: [medium]}
  position 1.25: {model.moe: {<<: *own, capacity_factor: 1.25}, sizes: [medium]}
  paced 1.0: {model.moe: {<<: *own, drop: paced}, sizes: [medium]}
  paced 1.25: {model.moe: {<<: *own, drop: paced, capacity_factor: 1.25}, sizes: [medium]}

  # Dropping, with a pool for each device over the whole batch.
  pooled paced 1.0:
    model.moe: &pool {drop: paced, capacity_factor: 1.0, capacity_pool: 4, sequences_per_group: batch}
  pooled paced 0.75: {model.moe: {<<: *pool, capacity_factor: 0.75}}
  pooled paced 1.0, loss-free: {<<: *loss_free, model.moe: *pool, sizes: [medium]}
  pooled position 1.0: {model.moe: {<<: *pool, drop: position}, sizes: [medium]}
  pooled position 0.75: {model.moe: {<<: *pool, drop: position, capacity_factor: 0.75}, sizes: [medium]}
  pooled priority 1.0: {model.moe: {<<: *pool, drop: priority}, sizes: [medium]}
  pooled priority 0.75: {model.moe: {<<: *pool, drop: priority, capacity_factor: 0.75}, sizes: [medium]}

  # Dropless controls that do about as little work as the pools at 1.0 and 0.75.
  null experts: {<<: *loss_free, model.moe.null_experts: 4}
  top-3: {model.moe.top_k: 3}
  dense: {model.moe: null, sizes: [medium]}
