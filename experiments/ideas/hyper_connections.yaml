# Four residual streams. The model starts out equal to the baseline.
model:
  block: experiments.ideas.hyper_connections:HyperBlock
  block_options: {streams: 4}
