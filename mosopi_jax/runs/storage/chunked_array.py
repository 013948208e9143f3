"""An array that is moved between a device and a checkpoint a few rows at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

CHUNK_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class ChunkedArray:
    """A view of an array that is too large to copy. Its leading axes are (runs, rows).

    Args:
        shape: The shape of the whole array.
        dtype: Its dtype.
        read_rows: Returns a slice of the rows, of every run, as a host array.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[slice], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows_per_chunk(self) -> int:
        row_bytes = self.size // self.shape[1] * self.dtype.itemsize
        return min(max(CHUNK_BYTES // row_bytes, 1), self.shape[1])

    def iterate_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield consecutive slices of the rows, each with its values."""
        for start in range(0, self.shape[1], self.rows_per_chunk):
            rows = slice(start, min(start + self.rows_per_chunk, self.shape[1]))
            yield rows, self.read_rows(rows).astype(self.dtype, copy=False)

    def astype(self, dtype: Any, copy: bool = False) -> Self:
        """Return a view whose chunks are converted to `dtype`."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, dtype or self.dtype)
        for rows, chunk in self.iterate_chunks():
            array[:, rows] = chunk
        return array
