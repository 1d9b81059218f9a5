# The ideas that train on text, beside configs/tiny.yaml, at half its length. Run `make train` first, for the teacher.
base: ../../configs/tiny.yaml
run_dir: runs/ideas
seeds: [0, 1, 2]
baseline: baseline

overrides:
  train: {steps: 450, eval_every: 150, eval_tokens: 131_072, sample_tokens: 0}
  checkpoint: {every: null, keep: 1, keep_best: false}

settings:
  baseline: {}
  short convolution:
    model.mixer: ["experiments.ideas.short_convolution:ShortConvolution", null]
  multi-token:
    model.architecture: experiments.ideas.multi_token:LooksAhead
    train.objective: experiments.ideas.multi_token:two_tokens
  distillation:
    train.objective: experiments.ideas.distillation:Distil
    train.objective_options: {teacher: runs/tiny}
  hyper-connections:
    model.block: experiments.ideas.hyper_connections:HyperBlock
    model.block_options: {streams: 4}
  shared experts:
    model.architecture: experiments.ideas.shared_experts:SharedExperts
    model.moe.num_experts: 16
  ReLU routing:
    model.moe: {router: "experiments.ideas.relu_routing:ReLURouter", capacity_factor: null}
