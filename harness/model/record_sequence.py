"""A read-only sequence of records that stay in a file of JSON lines.

The file is divided into blocks of whole lines. Memory holds the index of the blocks, and the one
block that was decoded last.
"""

import os
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cache
from itertools import chain
from operator import eq
from typing import IO, Any, Self, overload

# A slice up to this length is a list, which is faster. A longer one is a view, to bound memory.
MAX_LIST_SLICE_LENGTH = 10_000
# For writers. Indexing decodes one block, which takes under a millisecond at this size.
RECORDS_PER_BLOCK = 500


class BlockReader:
    """Has its own descriptor, so `file` may be closed, renamed or removed."""

    def __init__(self, file: IO[bytes], decode: Callable[[bytes], list[Any]]) -> None:
        self._descriptor = os.dup(file.fileno())
        self._decode = decode
        weakref.finalize(self, os.close, self._descriptor)

    def read_block(self, offset: int, size: int) -> list[Any]:
        return self._decode(os.pread(self._descriptor, size, offset))


class RecordSequence[T](Sequence[T]):
    """The records of `record_type` in the added blocks. It is pickled as a list."""

    def __init__(self, reader: BlockReader, record_type: type[T]) -> None:
        self._reader = reader
        self._record_type = record_type
        self._offsets = array("q")
        self._sizes = array("q")
        self._first_indexes = array("q", [0])  # Of each block, and then of `_tail`.
        self._tail: Sequence[T] = ()
        self._indexes = range(0)
        self._cached_block: tuple[int, list[T]] = (-1, [])

    def add_block(self, offset: int, size: int, record_count: int) -> None:
        if record_count:
            self._offsets.append(offset)
            self._sizes.append(size)
            self._first_indexes.append(self._first_indexes[-1] + record_count)
            self._indexes = range(self._first_indexes[-1])

    def create_view(self, length: int, tail: Sequence[T] = ()) -> Self:
        """Return the first `length` records, followed by `tail`."""
        view = copy(self)
        view._first_indexes = self._first_indexes[: bisect_right(self._first_indexes, length - 1)]
        view._first_indexes.append(length)
        view._tail = tail
        view._indexes = range(length + len(tail))
        return view

    def __len__(self) -> int:
        return len(self._indexes)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        if not isinstance(index, slice):
            return self._get_record(self._indexes[index])
        view = copy(self)
        view._indexes = self._indexes[index]
        return view if len(view) > MAX_LIST_SLICE_LENGTH else list(view)

    def __iter__(self) -> Iterator[T]:
        if self._indexes.step != 1:
            return map(self._get_record, self._indexes)
        return chain.from_iterable(self._iter_blocks(self._indexes.start, self._indexes.stop))

    def __add__(self, other: Iterable[T]) -> list[T]:
        return [*self, *other]

    def __radd__(self, other: Iterable[T]) -> list[T]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | RecordSequence):
            return NotImplemented
        return len(self) == len(other) and all(map(eq, self, other, strict=True))

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        return f"<{len(self):,} {self._record_type.__name__} records in a file>"

    def _iter_blocks(self, start: int, stop: int) -> Iterator[Sequence[T]]:
        while start < stop:
            first_index, records = self._find_block(start)
            records = records[start - first_index : stop - first_index]
            if not records:
                raise OSError("the history file was changed while it was being read")
            yield records
            start += len(records)

    def _get_record(self, index: int) -> T:
        first_index, records = self._find_block(index)
        return records[index - first_index]

    def _find_block(self, index: int) -> tuple[int, Sequence[T]]:
        """Return the records of the block that has `index`, and the index of the first of them."""
        first_indexes = self._first_indexes
        if index >= first_indexes[-1]:
            return first_indexes[-1], self._tail
        block_index = bisect_right(first_indexes, index) - 1
        cached_index, records = self._cached_block
        if cached_index != block_index:
            block = self._reader.read_block(self._offsets[block_index], self._sizes[block_index])
            records = [record for record in block if type(record) is self._record_type]
            self._cached_block = (block_index, records)
        first_index = first_indexes[block_index]
        count = first_indexes[block_index + 1] - first_index
        return first_index, records if count == len(records) else records[:count]


class LazySequence[T](Sequence[T]):
    """Calls `load` at the first access."""

    def __init__(self, load: Callable[[], Sequence[T]]) -> None:
        self._load = cache(load)

    def __len__(self) -> int:
        return len(self._load())

    def __getitem__(self, index: Any) -> Any:
        return self._load()[index]

    def __iter__(self) -> Iterator[T]:
        return iter(self._load())
