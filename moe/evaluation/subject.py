from moe.sources.opening import OpenedModel, open_model


def on_disk(name: str, overrides: None, *, allow_import: bool) -> OpenedModel:
    return open_model(name, allow_import=allow_import)
