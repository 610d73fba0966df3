"""Key streams, and many uniform draws for the price of one."""

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray


class Stream(enum.IntEnum):
    """What a seed's keys are used for. No two uses share a key."""

    TRAINING = 0
    EVALUATION = 1


def stream_key(seed: int | Array, stream: Stream) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), stream.value)


def indexed_keys(key: PRNGKeyArray, count: int) -> PRNGKeyArray:
    """Keys that depend on their index alone, and not on how many there are."""
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, jnp.arange(count))


def uniforms(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Uniform draws in [0, 1), at a resolution of 2^-24.

    A Threefry block per grid cell would dominate a step. Instead an integer hash, with
    MurmurHash3's multipliers, mixes the key's 64 bits with each index.
    """
    jax.random.bits(key)  # compiled away, but tells JAX's reuse checker that the key is spent
    words = jax.random.key_data(key)
    offset, mask = words[0], words[-1]
    index = 1 + np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    x = offset + index * np.uint32(0x9E3779B9)
    x = (x ^ (x >> 16)) * np.uint32(0xCC9E2D51) ^ mask
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def pick(uniform: Float[Array, "*shape"], count: int) -> Int[Array, "*shape"]:
    """Turn uniform draws into integers in [0, count)."""
    return (uniform * count).astype(jnp.int32)
