"""Real models, where a mirror of the Hub lacks some."""

from contextlib import suppress

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from benchmarks.data import BERT

UNCASED = (BERT, "distilbert/distilbert-base-uncased")  # The two have one vocabulary.


def served(*names):
    """The first that the Hub's own client can fetch. padless is not asked, so its faults are never skipped."""
    for name in names:
        with suppress(HfHubHTTPError, LocalEntryNotFoundError):
            snapshot_download(name, allow_patterns="config.json")
            return name
    pytest.skip(f"the Hub does not serve {' or '.join(names)}")
