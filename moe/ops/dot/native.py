"""Ragged products in C++: the default on CPU."""

from jaxtyping import Array, Float, Int

from moe.ops.native import call


def matmul(
    lhs: Float[Array, "m k"], rhs: Float[Array, "g _ _"], group_sizes: Int[Array, " g"], *, transpose_rhs: bool
) -> Float[Array, "m n"]:
    shape = lhs.shape[0], rhs.shape[1 if transpose_rhs else 2]
    (out,) = call("matmul", (lhs, rhs, group_sizes), [shape], [transpose_rhs])
    return out.astype(lhs.dtype)


def outer(lhs: Float[Array, "m k"], rhs: Float[Array, "m n"], group_sizes: Int[Array, " g"]) -> Float[Array, "g k n"]:
    shape = group_sizes.size, lhs.shape[1], rhs.shape[1]
    (out,) = call("outer", (lhs, rhs, group_sizes), [shape])
    return out.astype(lhs.dtype)
