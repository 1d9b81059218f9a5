"""The expert modules that have a name."""

from moe.layers.experts.tensor_train import TensorTrainExperts

EXPERTS = {"tensor_train": TensorTrainExperts}
