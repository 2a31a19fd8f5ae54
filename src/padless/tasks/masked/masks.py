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
    """Return how many targets a sequence of each size should have."""
    return np.rint(sizes * options.rate).astype(np.int64).clip(1, options.max_predictions)


def choose(sizes: Integers, maskable: Flags, joined: Flags, draws: Draws, options: MaskingOptions) -> Flags:
    """Return which tokens are targets. `sizes` is [sequences], and the other arrays are [tokens].

    Words are taken in the order of their draws, passing over any that would overshoot the sequence's budget.
    """
    begins_word = maskable
    if options.whole_word:
        begins_word = maskable & ~(joined & np.roll(maskable, 1))
    word_of = begins_word.cumsum() - 1  # [tokens]
    word_starts = np.flatnonzero(begins_word)  # [words]
    word_lengths = np.bincount(word_of[maskable], minlength=len(word_starts))
    sequence_of = np.arange(len(sizes)).repeat(sizes)[word_starts]  # [words]
    sort_keys = sequence_of.astype(np.uint64) << 40 | draws[word_starts] >> 24  # By sequence, and then by draw.
    order = np.argsort(sort_keys, kind="stable")

    budget = budgets(sizes, options)
    budget_left = budget
    taken = np.zeros(len(word_starts) + 1, np.int64)  # Each word's targets. The last serves tokens before any word.
    waiting = order
    while True:
        still_fits = word_lengths[waiting] <= budget_left[sequence_of[waiting]]
        waiting = waiting[still_fits & (taken[waiting] == 0)]
        if not len(waiting):
            break
        # Each sequence takes its waiting words up to the first that does not fit.
        sequences = sequence_of[waiting]
        totals = word_lengths[waiting].cumsum()
        before_sequence = (totals - word_lengths[waiting])[np.searchsorted(sequences, sequences)]
        fitting = waiting[totals - before_sequence <= budget_left[sequences]]
        taken[fitting] = word_lengths[fitting]
        spent = np.bincount(sequence_of[fitting], word_lengths[fitting], len(sizes))
        budget_left = budget_left - spent.astype(np.int64)

    # Where every word is longer than the budget, the first is taken all the same, as far as the cap allows.
    sequences, first_in_order = np.unique(sequence_of[order], return_index=True)
    has_no_target = budget_left[sequences] == budget[sequences]
    forced = order[first_in_order[has_no_target]]
    taken[forced] = word_lengths[forced].clip(None, options.max_predictions)

    position_in_word = np.arange(len(maskable)) - np.append(word_starts, 0)[word_of]
    return maskable & (position_in_word < taken[word_of])


def replacements(ids: Integers, draws: Draws, tokens: MaskTokens) -> Integers:
    """Return each target's input id: of ten, eight become the mask, one stays, and one is any ordinary token."""
    hashed = splitmix64(draws)
    tenths = hashed % 10
    ordinary_index = ((hashed >> 8) % (tokens.vocab_size - len(tokens.special))).astype(int)
    ordinary_before_special = np.array(tokens.special) - np.arange(len(tokens.special))
    random_ids = ordinary_index + np.searchsorted(ordinary_before_special, ordinary_index, "right")
    unmasked_ids = np.where(tenths == 8, ids, random_ids)
    return np.where(tenths < 8, tokens.mask, unmasked_ids)
