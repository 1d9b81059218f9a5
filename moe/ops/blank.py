"""Buffers that are about to be written into, and so need not be filled first."""

import jax
from jaxtyping import Array, Float

from moe.ops import primitive
from moe.ops.primitive import Target
from moe.ops.varying import shaped_like, zeros_like


def _stand_in(length: int, after: Float[Array, "n d"]) -> Float[Array, "length d"]:
    return zeros_like(after, (length, after.shape[1]))


def blank(length: int, *, after: Float[Array, "n d"]) -> Float[Array, "length d"]:
    """Returns `length` uninitialised rows of the width and type of `after`.

    This is `lax.empty` with a row of `after` as an operand. Without one, XLA would make every layer's buffer at the
    start of the step, or make one and copy it.
    """

    def allocate(target: Target, after: Array) -> Array:
        if target.platform != "cuda" or target.is_exported:
            return _stand_in(length, after)
        result = shaped_like(after, (length, after.shape[1]))
        return jax.ffi.ffi_call("AllocateBuffer", result, custom_call_api_version=1, vmap_method="broadcast_all")(after)

    def reference(after: Array) -> Array:
        return _stand_in(length, after)

    return primitive.kernel("blank", allocate, reference, after[:1], like=reference(after))
