# Half as wide, with half as many hidden units again: an assignment then costs what the baseline's does.
model:
  moe:
    experts: experiments.ideas.latent_experts:LatentExperts
    experts_options: {d_latent: 48}
    d_hidden: 192
