# The first block mixes by convolution, and the second by attention.
model:
  mixer: ["experiments.ideas.short_convolution:ShortConvolution", null]
