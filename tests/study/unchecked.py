"""In place of the planner's check of a config, which takes most of a second."""

from moe.config.models import abstract_model

_MODELS = {}


def model_of(config, cards, built):
    if (keys := config.model.model_dump_json()) not in _MODELS:
        _MODELS[keys] = abstract_model(config.model)
    return _MODELS[keys]
