"""Which tokens are masked, and with what (Devlin et al. 2019)."""

import numpy as np
from numpy.typing import NDArray

from padless.config.options import MaskingOptions
from padless.data.store.index import Integers
from padless.planning.draws import splitmix64
from padless.tasks.masked.rules import MaskTokens

Flags = NDArray[np.bool_]
Draws = NDArray[np.uint64]


def budgets(sizes: Integers, options: MaskingOptions) -> Integers:
    """The targets that each sequence should have."""
    return np.rint(sizes * options.rate).astype(np.int64).clip(1, options.max_predictions)


def choose(sizes: Integers, maskable: Flags, joined: Flags, draws: Draws, options: MaskingOptions) -> Flags:
    """Words are taken in the order of their draws, passing over any that would overshoot the sequence's budget."""
    begins = maskable & ~(joined & np.roll(maskable, 1)) if options.whole_word else maskable
    word_of, firsts = begins.cumsum() - 1, np.flatnonzero(begins)
    lengths = np.bincount(word_of[maskable], minlength=len(firsts))
    owners = np.arange(len(sizes)).repeat(sizes)[firsts]
    every = waiting = np.argsort(owners.astype(np.uint64) << 40 | draws[firsts] >> 24, kind="stable")
    taken, left = np.zeros(len(firsts) + 1, np.int64), budgets(sizes, options)
    while len(waiting := waiting[(lengths[waiting] <= left[owners[waiting]]) & (taken[waiting] == 0)]):
        totals, theirs = lengths[waiting].cumsum(), owners[waiting]
        fitting = waiting[totals - (totals - lengths[waiting])[np.searchsorted(theirs, theirs)] <= left[theirs]]
        taken[fitting] = lengths[fitting]
        left = left - np.bincount(owners[fitting], lengths[fitting], len(sizes)).astype(np.int64)

    # Where every word is longer than the budget, the first is taken all the same, as far as the cap allows.
    sequences, places = np.unique(owners[every], return_index=True)
    forced = every[places[left[sequences] == budgets(sizes, options)[sequences]]]
    taken[forced] = lengths[forced].clip(None, options.max_predictions)
    return maskable & (np.arange(len(maskable)) - np.append(firsts, 0)[word_of] < taken[word_of])


def replacements(ids: Integers, draws: Draws, tokens: MaskTokens) -> Integers:
    """Of ten, eight become the mask, one stays, and one becomes any token that is not special."""
    tenths, drawn = (fate := splitmix64(draws)) % 10, (fate >> 8) % (tokens.vocab_size - len(tokens.special))
    skipped = np.searchsorted(np.array(tokens.special) - np.arange(len(tokens.special)), drawn.astype(int), "right")
    return np.where(tenths < 8, tokens.mask, np.where(tenths == 8, ids, drawn.astype(int) + skipped))
