"""How far the default size of a step grows, to hold whole groups."""

import numpy as np

from padless.config import defaults
from padless.config.options import PlanOptions
from padless.planning.plan import Windows
from padless.planning.selection import Selection

# A step may grow to hold so many groups of the mean size. So a few huge groups are cut, and do not set the batch size.
MEAN_GROUPS = 4
MEDIAN_GROUPS = 2  # Or so many of the median token's: in logs, a few long traces may have most of the tokens.
LEAST_EPOCH_STEPS = 25  # Or it may grow to the usual size for chats, while an epoch keeps so many steps.
# Which sequences make a group depends on the size of a step. They are sought for an epoch of so few steps.
TRIAL_STEPS = 8


def room_for_groups(selection: Selection, room: int, options: PlanOptions) -> int:
    """Return the tokens that a step should have for this source's groups, or 0. It has `room` for them so far."""
    tokens = selection.tally.amount(selection.unit("tokens"))
    trial = min(defaults.DOCUMENT_STEP_TOKENS, max(1, tokens // TRIAL_STEPS))
    needs = [0]
    if selection.has_ties:
        # Any seed gathers the same ties, and the default must not depend on the run's.
        windows = Windows(selection, 0 if options.shuffle or options.group_by_prefix else None, "tokens")
        needs.append(_room(windows, tokens, trial))
    most = min(defaults.CHAT_STEP_TOKENS, trial)  # For a prefix, which may have any number of sequences.
    if options.group_by_prefix and most > room:
        needs.append(min(most, _room(Windows(selection, None, "tokens", by_prefix=True), tokens, most)))
    return max(needs)


def _room(windows: Windows, tokens: int, limit: int) -> int:
    groups = windows.first_groups(limit)
    largest = int(groups.uncut_amounts.max(initial=0))
    of_the_mean = MEAN_GROUPS * int(groups.amounts(windows.unit).mean())
    usual = min(defaults.CHAT_STEP_TOKENS, tokens // LEAST_EPOCH_STEPS)
    largest_first = np.sort(groups.uncut_amounts)[::-1]
    beyond_half = largest_first[2 * largest_first.cumsum() > groups.amounts(windows.unit).sum()]
    of_the_median = MEDIAN_GROUPS * int(beyond_half.max(initial=0))
    return min(largest, max(of_the_mean, of_the_median, usual), defaults.DOCUMENT_STEP_TOKENS)
