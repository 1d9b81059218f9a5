# top_k is the mean number of experts that the penalty steers to. At first, tokens take half of them.
model:
  moe:
    router: experiments.ideas.relu_routing:ReLURouter
    capacity_factor: null
