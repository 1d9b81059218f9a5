# Both layers choose among the same 16 experts, where the baseline has 8 in each. So its size and FLOPs are about equal.
model:
  architecture: experiments.ideas.shared_experts:SharedExperts
  moe: {num_experts: 16}
