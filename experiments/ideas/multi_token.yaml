model:
  architecture: experiments.ideas.multi_token:LooksAhead
train:
  objective: experiments.ideas.multi_token:two_tokens
