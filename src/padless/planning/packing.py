"""Best-fit decreasing, worked on runs of like rows, so that its time follows the distinct lengths and not the items."""

from bisect import bisect_left, insort
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from padless.errors import BadValue


def pack(lengths: ArrayLike, capacity: int, max_items: int | None = None) -> NDArray[np.int64]:
    """The row of each item, numbered from 0. No row holds more than `capacity` in all, or more than `max_items` items.

    The longest item that is left goes into the fullest row that has room for it. Bad input raises `ValueError`.
    """
    sizes = _checked(lengths, capacity, max_items)
    shortfall = (capacity - sizes).astype(np.min_scalar_type(capacity))  # NumPy sorts up to 16 bits in linear time.
    order = np.argsort(shortfall, kind="stable")
    edges = np.flatnonzero(np.diff(shortfall[order])) + 1
    most = max_items or len(sizes)

    runs: dict[int, list[tuple[int, int, int]]] = {}  # By the room left: first row, rows, and the items in each.
    rooms: list[int] = []
    packed, opened = np.empty(len(sizes), np.int64), 0

    def keep(room: int, first: int, rows: int, items: int) -> None:
        if rows and items < most:
            if room not in runs:
                insort(rooms, room)
            runs.setdefault(room, []).append((first, rows, items))

    for waiting in np.split(order, edges) if len(sizes) else ():
        size = int(sizes[waiting[0]])
        while len(waiting):
            if (at := bisect_left(rooms, size)) < len(rooms):
                first, rows, items = runs[room := rooms[at]].pop()
                if not runs[room]:
                    del runs[room], rooms[at]
            else:
                room, first, rows, items = capacity, opened, 0, 0
            # A row that has taken one is then the fullest, so it takes as many as fit.
            each = min(room // size if size else most, most - items, len(waiting))
            used = min(rows or len(waiting), len(waiting) // each)
            packed[waiting[: used * each]] = np.arange(first, first + used).repeat(each)
            waiting, opened = waiting[used * each :], max(opened, first + used)
            keep(room, first + used, max(0, rows - used), items)
            keep(room - each * size, first, used, items + each)
    return packed


def _checked(lengths: ArrayLike, capacity: int, max_items: int | None) -> NDArray[np.int64]:
    for name, value in (("capacity", capacity), ("max_items", 1 if max_items is None else max_items)):
        if not isinstance(value, Integral) or value < 1:
            raise BadValue(f"{name} is {value!r}. Give a whole number of at least 1.")
    sizes = np.asarray(lengths)
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise BadValue(f"lengths has the shape {sizes.shape} and the type {sizes.dtype}. Give a flat list of integers.")
    if len(bad := np.flatnonzero((sizes < 0) | (sizes > capacity))):
        raise BadValue(
            f"Item {bad[0]} has the length {sizes[bad[0]]}, and the capacity is {capacity}. Split or drop it."
        )
    return sizes.astype(np.int64, copy=False)
