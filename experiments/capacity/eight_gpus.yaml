# gpu.yaml for eight H100s, with each run's experts spread over them. Its 3.3e19 FLOPs take six hours at 20% of their peak.
# That share is assumed. Compiling, and any widening of the rate's grid, come on top.
base: ../../configs/fineweb_one_gpu.yaml
run_dir: runs/capacity-eight-gpus
baseline: one guest
# Once it has run, `cost=seconds` judges the same runs by the clock, which also counts what travels.

overrides:
  data: {max_tokens: 1e9, val_fraction: 0.005}
  model: {num_kv_heads: null, moe: {num_experts: 64, top_k: 4, capacity_factor: null}}
  train: {batch_size: 128, eval_every: null, sample_tokens: 0}
  optimizer.warmup_steps: 100
  checkpoint: {every: 1000, keep: 1, keep_best: false}
  mesh.expert: 8

# model.d_hidden is the dense model's: top_k times an expert's width, for equal active FLOPs.
sizes:
  small: {model: {d_model: 512, num_layers: 6, num_heads: 4, d_hidden: 1024, moe.d_hidden: 256}, train.tokens: 1.1e8}
  medium: {model: {d_model: 768, num_layers: 8, num_heads: 6, d_hidden: 1536, moe.d_hidden: 384}, train.tokens: 3e8}
  large: {model: {d_model: 1024, num_layers: 12, num_heads: 8, d_hidden: 2048, moe.d_hidden: 512}, train.tokens: 8.2e8}

tune: {optimizer.learning_rate: [5e-4, 1e-3, 2e-3]}

settings:
  dropless: {}
  one guest: {model.moe.guest_experts: 1}
  # Loss-free balancing, in the form that has no rate to tune.
  quantile: {model.moe: {balance_weight: 0, router_options: {quantile_balancing: true, quantile_decay: 0.5}}}
  position 1.25: {model.moe: {drop: position, capacity_factor: 1.25}}
  paced 1.0: {model.moe: {drop: paced, capacity_factor: 1.0}}
  pooled paced 1.0: {model.moe: &pool {drop: paced, capacity_factor: 1.0, capacity_pool: 8, sequences_per_group: batch}}
  pooled paced 0.75: {model.moe: {<<: *pool, capacity_factor: 0.75}}
  top-3, one guest: {model.moe: {top_k: 3, guest_experts: 1}}  # As little work as the pool at 0.75.
  dense: {model.moe: null}
