"""In place of the planner's check of a config, which takes most of a second."""

from moe.training.building import build

_PARTS = {}


def parts_of(config, cards, open_data, built):
    if (keys := config.model.model_dump_json()) not in _PARTS:
        _PARTS[keys] = build(config, open_data=open_data)
    return _PARTS[keys]._replace(data=open_data(config))
