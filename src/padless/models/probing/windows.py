"""Attention windows, narrowed so that the probe's short sequences cross them.

A model may state its window to the attention function, or only in the mask, which a packed batch does not have.
Sequences that end inside the window cannot tell the two apart, and sequences that cross a real one are slow to probe.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel

from padless.nn.mixers import boundaries

NARROW = 8
_SPANS = ("window", "window_size", "attention_chunk_size")
_TOP_KEYS = ("index_topk", "indexer_budget", "keep_window_size")


def keeps_top_keys(model: PreTrainedModel, max_length: int) -> bool:
    """Return whether attention keeps only its best keys, and a sequence may have more.

    Which of several equal keys `topk` keeps depends on the width of the row, so padding changes the result wherever
    scores tie. A few sequences need not hold a tie, so measuring would miss it.
    """
    settings = vars(model.config.get_text_config())
    return any(type(settings.get(name)) is int and settings[name] < max_length for name in _TOP_KEYS)


def _is_window(name: str, value: object, max_length: int) -> bool:
    if type(value) is not int or value <= NARROW:
        return False
    # Llama 4 scales queries by their place in the whole batch, beyond `floor_scale`, however short the sequences are.
    return name == "floor_scale" or (value < max_length and name.endswith(_SPANS))


@contextmanager
def narrowed_windows(model: PreTrainedModel, max_length: int) -> Iterator[None]:
    """Narrow the windows for the length of the block: the config's, and the copies that layers keep."""
    originals = [
        (holder, name, value)
        for holder in (model.config.get_text_config(), *model.modules())
        for name, value in vars(holder).items()
        if _is_window(name, value, max_length)
    ]
    originals.append((boundaries, "LONGEST_BLOCK", boundaries.LONGEST_BLOCK))  # So that scans hand on their states.
    try:
        for holder, name, _ in originals:
            setattr(holder, name, NARROW)
        if any(name == "sliding_window" for _, name, _ in originals) and hasattr(model.config, "local_attention"):
            # ModernBERT's config counts the tokens on both sides, and its layers those on one with the query.
            originals.append((model.config, "local_attention", model.config.local_attention))
            model.config.local_attention = 2 * (NARROW - 1)
        yield
    finally:
        for holder, name, value in originals:
            setattr(holder, name, value)
