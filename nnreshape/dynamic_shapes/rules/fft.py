"""Fourier transforms. One of dynamic length is a convolution of static length (Bluestein)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import FftType

from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    Sizes,
    UnsupportedPrimitiveError,
    resize_axes,
    take_clipped,
)
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.shapes.sizes import Size

MAX_DYNAMIC_LENGTH = 2**20  # so that `_square_modulo` fits 32 bits


def _eval_fft(context: RuleContext, x: jax.Array) -> Any:
    sizes, kind, lengths = context.sizes, context.params["fft_type"], context.params["fft_lengths"]
    if not any(map(is_dynamic, lengths)):
        return context.bind(x)
    axes = list(enumerate(lengths, x.ndim - len(lengths)))
    if kind in (FftType.FFT, FftType.RFFT):
        # The interpreter truncates the last axis of a real transform to its first half.
        for axis, length in axes:
            x = _transform_axis(sizes, x, axis, length)
        return x
    for axis, length in axes:
        if kind == FftType.IRFFT and axis == x.ndim - 1:
            x = _extend_hermitian(sizes, x, length)
        x = _transform_axis(sizes, x.conj(), axis, length).conj() / sizes.get_logical_size(length)
    return x.real if kind == FftType.IRFFT else x


def _transform_axis(sizes: Sizes, x: jax.Array, axis: int, length: Size) -> jax.Array:
    """The forward transform, by `j * k == (j**2 + k**2 - (k - j)**2) / 2`."""
    if not is_dynamic(length):
        return jnp.fft.fft(x, axis=axis)
    if (padded := x.shape[axis]) > MAX_DYNAMIC_LENGTH:
        message = f"transforms a dynamic axis longer than {MAX_DYNAMIC_LENGTH}"
        raise UnsupportedPrimitiveError(message, [length])
    x, count = jnp.moveaxis(x, axis, -1), sizes.get_logical_size(length)
    period = 1 << (2 * padded - 1).bit_length()
    indices = lax.iota("int32", period)
    distances = jnp.minimum(indices, period - indices)
    half_turns = _square_modulo(distances, 2 * count).astype(x.real.dtype) / count
    chirp = jnp.where(distances < count, jnp.exp(-1j * jnp.pi * half_turns), 0)
    weighted = jnp.where(indices[:padded] < count, x * chirp[:padded], 0)
    spectrum = jnp.fft.fft(resize_axes(weighted, {x.ndim - 1: period})) * jnp.fft.fft(chirp.conj())
    return jnp.moveaxis(jnp.fft.ifft(spectrum)[..., :padded] * chirp[:padded], -1, axis)


def _square_modulo(x: jax.Array, modulus: jax.Array) -> jax.Array:
    """Exact, since the phase of a large square would lose all its digits in floating point."""
    x, modulus = x.astype("uint32"), modulus.astype("uint32")
    return (((x * (x >> 10) % modulus) << 10) + x * (x & 1023)) % modulus


def _extend_hermitian(sizes: Sizes, x: jax.Array, length: Size) -> jax.Array:
    """The whole spectrum of a real signal along the last axis, from its first half."""
    indices = lax.iota("int32", sizes.get_padded_size(length))
    mirrored = sizes.get_logical_size(length) - indices
    x = take_clipped(x, x.ndim - 1, jnp.minimum(indices, mirrored))
    return jnp.where(indices <= mirrored, x, x.conj())


RULES: dict[str, Rule] = {"fft": _eval_fft}
