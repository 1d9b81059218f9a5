"""An architecture: one set of experts for all layers, each of which keeps its own router."""

import moe


class SharedExperts(moe.Transformer):
    """The experts are one module, so they are trained, counted and stored once."""

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings)  # type: ignore[arg-type]
        first, *others = self.moe_layers
        for layer in others:
            layer.experts = first.experts
