import subprocess
import sys

import numpy as np
import pytest

import padless


def one_at_a_time(lengths, capacity):
    """Best-fit decreasing as the textbook has it. Returns the rows' loads."""
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row, load in enumerate(loads) if load + length <= capacity]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += length
        else:
            loads.append(length)
    return sorted(loads)


@pytest.mark.parametrize("seed", range(40))
def test_it_is_best_fit_decreasing_and_keeps_to_its_cap(seed):
    draws = np.random.default_rng(seed)
    capacity, cap = int(draws.choice([1, 7, 64, 255, 256, 70_000])), int(draws.integers(1, 5))
    lengths = draws.integers(0, 1 + capacity // draws.integers(1, 4), draws.integers(1, 300))
    assert sorted(np.bincount(padless.pack(lengths, capacity), lengths)) == one_at_a_time(lengths, capacity)
    rows = padless.pack(lengths.tolist(), capacity, max_items=cap)
    assert 1 <= np.bincount(rows).min() <= np.bincount(rows).max() <= cap
    assert np.bincount(rows, lengths).max() <= capacity


def test_nothing_and_narrow_types():
    assert padless.pack([], 8).tolist() == []
    assert padless.pack(np.array([200, 200, 100], np.uint8), 512).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 9], 8), "Item 1 has the length 9"),
        (([-1], 8), "Item 0"),
        (([1.5], 8), "integers"),
        (([1], 0), "capacity is 0"),
        (([1], 8, 0), "max_items is 0"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        padless.pack(*arguments)


def test_neither_the_import_nor_pack_loads_torch():
    code = "import sys, padless; a = 'numpy' in sys.modules; padless.pack([1], 2); print(a, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"
