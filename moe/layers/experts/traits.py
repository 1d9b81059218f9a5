"""What an expert module declares that it can do."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertTraits:
    """Set as `traits` on a subclass of `Experts` that has its own `__call__`. Any other subclass inherits them all.

    Attributes:
      fused: Its call gives what `Experts` gives, so the layer may run the fused kernels in its place.
      splits: Its result is a sum over the hidden units, so each device of the `tensor` axis computes a share.
        Otherwise each of them runs the whole module.
      lora: Its call goes through `up`, `gate` and `down`, so adapters on those take effect.
      export: Its weights and activation say all that it computes, so `moe.hf.save` may write them.

    Example:
      class Halved(moe.Experts):
          traits = moe.ExpertTraits(splits=True, lora=True)

          def __call__(self, rows, group_sizes):
              return super().__call__(rows, group_sizes) / 2
    """

    fused: bool = False
    splits: bool = False
    lora: bool = False
    export: bool = False


def declared_traits(kind: type) -> ExpertTraits:
    """Traits describe a `__call__`, so a class that brings a new one inherits none."""
    for ancestor in kind.__mro__:
        if isinstance(traits := vars(ancestor).get("traits"), ExpertTraits):
            return traits
        if "__call__" in vars(ancestor):
            break
    return ExpertTraits()
