data:
  source: experiments.ideas.recall:Recall
  source_options: {symbols: 64}
model:
  vocab_size: 128  # The keys, and as many values.
train:
  objective: experiments.ideas.recall:with_accuracy
  seq_len: 32
  batch_size: 64
  epochs: 1
optimizer:
  learning_rate: 0.002
