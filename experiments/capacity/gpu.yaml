# The capacity study as a ladder on FineWeb-Edu, for one H100. Its 6.7e17 FLOPs take an hour at 20% of the card's peak.
# That share is assumed. Compiling, and any widening of the rate's grid, come on top.
base: ../../configs/fineweb_one_gpu.yaml
run_dir: runs/capacity-gpu
baseline: one guest
cost: busiest_flops  # As on 8 devices. A guest on one card only changes that count.

overrides:
  data: {max_tokens: 2e8, val_fraction: 0.01}
  model: {num_kv_heads: null, moe: {num_experts: 64, top_k: 4, capacity_factor: null}}
  train: {batch_size: 32, eval_every: null, eval_tokens: 1_048_576, sample_tokens: 0}
  optimizer.warmup_steps: 50
  checkpoint: {every: 1000, keep: 1, keep_best: false}

# model.d_hidden is the dense model's: top_k times an expert's width, for equal active FLOPs.
sizes:
  small: {model: {d_model: 128, num_layers: 4, num_heads: 2, d_hidden: 256, moe.d_hidden: 64}, train.tokens: 1.2e7}
  medium: {model: {d_model: 256, num_layers: 6, num_heads: 4, d_hidden: 512, moe.d_hidden: 128}, train.tokens: 3.2e7}
  large: {model: {d_model: 384, num_layers: 8, num_heads: 6, d_hidden: 768, moe.d_hidden: 192}, train.tokens: 9e7}

tune: {optimizer.learning_rate: [1e-3, 2e-3, 4e-3]}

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
