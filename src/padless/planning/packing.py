"""Best-fit decreasing, worked on runs of like rows, so that its time follows the distinct lengths and not the items."""

from bisect import bisect_left, insort
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from padless.errors import BadValue

# Consecutive rows that are alike: the room left in each, the first row, the number of rows, and the items in each.
# A named tuple would make packing a fifth slower where most lengths are distinct.
_Run = tuple[int, int, int, int]


class _OpenRuns:
    """The runs that can take another item, by their room."""

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self._by_room: dict[int, list[_Run]] = {}
        self._rooms: list[int] = []  # Sorted.

    def add(self, room: int, first: int, rows: int, items: int) -> None:
        if not rows or items >= self._max_items:
            return
        if room not in self._by_room:
            insort(self._rooms, room)
            self._by_room[room] = []
        self._by_room[room].append((room, first, rows, items))

    def pop_fullest(self, size: int) -> _Run | None:
        """Remove and return the fullest run that has room for an item of this size, if any has."""
        index = bisect_left(self._rooms, size)
        if index == len(self._rooms):
            return None
        room = self._rooms[index]
        runs = self._by_room[room]
        run = runs.pop()
        if not runs:
            del self._by_room[room]
            del self._rooms[index]
        return run


def pack(lengths: ArrayLike, capacity: int, max_items: int | None = None) -> NDArray[np.int64]:
    """Return the row of each item, from 0. No row holds more than `capacity` in all, or more than `max_items` items.

    The longest item that is left goes into the fullest row that has room for it. Bad input raises `ValueError`.
    """
    sizes = _checked(lengths, capacity, max_items)
    shortfall = (capacity - sizes).astype(np.min_scalar_type(capacity))  # NumPy sorts up to 16 bits in linear time.
    order = np.argsort(shortfall, kind="stable")
    edges = np.flatnonzero(np.diff(shortfall[order])) + 1
    by_size = np.split(order, edges) if len(sizes) else []
    most_items = max_items or len(sizes)

    open_runs = _OpenRuns(most_items)
    row_of_item = np.empty(len(sizes), np.int64)
    rows_opened = 0
    for waiting in by_size:
        size = int(sizes[waiting[0]])
        while len(waiting):
            # A run of 0 rows stands for as many new ones as are needed.
            room, first, rows, items = open_runs.pop_fullest(size) or (capacity, rows_opened, 0, 0)
            # A row that has taken one is then the fullest, so it takes as many as fit.
            fitting = room // size if size else most_items
            items_each = min(fitting, most_items - items, len(waiting))
            rows_used = min(rows or len(waiting), len(waiting) // items_each)
            placed = rows_used * items_each
            row_of_item[waiting[:placed]] = np.arange(first, first + rows_used).repeat(items_each)
            waiting = waiting[placed:]
            rows_opened = max(rows_opened, first + rows_used)
            open_runs.add(room, first + rows_used, max(0, rows - rows_used), items)
            open_runs.add(room - items_each * size, first, rows_used, items + items_each)
    return row_of_item


def _checked(lengths: ArrayLike, capacity: int, max_items: int | None) -> NDArray[np.int64]:
    for name, value in (("capacity", capacity), ("max_items", 1 if max_items is None else max_items)):
        if not isinstance(value, Integral) or value < 1:
            raise BadValue(f"{name} is {value!r}. Give a whole number of at least 1.")
    sizes = np.asarray(lengths)
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise BadValue(f"lengths has the shape {sizes.shape} and the type {sizes.dtype}. Give a flat list of integers.")
    bad = np.flatnonzero((sizes < 0) | (sizes > capacity))
    if len(bad):
        raise BadValue(
            f"Item {bad[0]} has the length {sizes[bad[0]]}, and the capacity is {capacity}. Split or drop it."
        )
    return sizes.astype(np.int64, copy=False)
