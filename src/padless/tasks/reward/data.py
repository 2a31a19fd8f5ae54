"""Pairs, read as for preference tuning, so that the two tasks share their stores."""

from padless.tasks.preference.pairs import PairData

DATA_SPEC = PairData()
