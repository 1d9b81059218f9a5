"""What an expert module declares that it can do."""

import dataclasses

from moe.routing.traits import Traits


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertTraits(Traits):
    """What a subclass of `Experts` declares in its attribute `traits`, if it overrides a method such as `__call__`.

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
