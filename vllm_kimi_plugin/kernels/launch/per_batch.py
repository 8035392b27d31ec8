"""Mark the numbers and the buffers of a layer that shrink with its batch.

A layer is recorded for the largest batch of a token bucket, and replayed for all of them. What is not marked keeps
the size that it had in the recording.
"""

from collections.abc import Callable
from typing import Self
from weakref import WeakSet

from torch import Tensor, UntypedStorage

_per_token: WeakSet[UntypedStorage] = WeakSet()


class PerBatch(int):
    """`function(rows)`, where `rows` is a multiple of the batch's tokens. Arithmetic on it gives an unmarked number."""

    _rows: int
    _function: Callable[[int], int]

    def __new__(cls, rows: int, function: Callable[[int], int] = int) -> Self:
        number = super().__new__(cls, function(rows))
        number._rows, number._function = rows, function
        return number

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        """Another process, such as the emulator's, gets the plain number."""
        return int, (int(self),)

    def then(self, function: Callable[[int], int]) -> "PerBatch":
        """Return `function(self)`, marked."""
        return PerBatch(self._rows, lambda rows: function(self._function(rows)))

    def in_pieces_of(self, size: int) -> "PerBatch":
        return self.then(lambda number: -(-number // size))

    def at(self, tokens: int, recorded_tokens: int) -> int:
        return self._function(self._rows * tokens // recorded_tokens)


def per_token(tensor: Tensor) -> Tensor:
    """Mark a new tensor whose first dimension is a multiple of the batch's tokens."""
    _per_token.add(tensor.untyped_storage())
    return tensor


def is_per_token(storage: UntypedStorage) -> bool:
    return storage in _per_token
