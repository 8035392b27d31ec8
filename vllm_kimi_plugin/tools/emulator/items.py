"""Memory is read and written in items, one for each active lane: opaque runs of 1 to 64 bytes."""

import numpy as np

from vllm_kimi_plugin.tools.emulator.floats import U32, Array


def at_every_byte(data: Array, size: int) -> Array:
    """A view whose item i is the `size` bytes from byte i."""
    return np.ndarray(max(0, len(data) - size + 1), f"V{size}", data.data, strides=(1,))


def to_words(items: Array, signed: bool = False) -> Array:
    """[items, registers]"""
    if items.itemsize < 4:
        return items.view(f"{'i' if signed else 'u'}{items.itemsize}").astype(U32)[:, None]
    return items.view(U32).reshape(-1, items.itemsize // 4)


def from_words(words: Array, size: int) -> Array:
    exact = words.astype(f"u{size}") if size < 4 else np.ascontiguousarray(words)
    return exact.view(f"V{size}").reshape(-1)


def spread(words: Array, lanes: Array) -> Array:
    """[waves, 64, registers], with zeros outside `lanes`."""
    if len(words) == lanes.size:
        return words.reshape(*lanes.shape, -1)
    result = np.zeros((*lanes.shape, words.shape[1]), U32)
    result[lanes] = words
    return result
