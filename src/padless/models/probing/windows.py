"""Attention windows, narrowed so that the probe's short sequences cross them.

A model may state its window to the attention function, or only in the mask, which a packed batch does not have.
Sequences that end inside the window cannot tell the two apart, and sequences that cross a real one are slow to probe.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig, PreTrainedModel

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


def shares_capacity(model: PreTrainedModel) -> bool:
    """Return whether all rows of a batch compete for its experts' capacity, which in the probe has no limit."""
    return any(hasattr(module, "moe_eval_capacity_token_fraction") for module in model.modules())


def _sliding_window(config: PreTrainedConfig) -> int | None:
    if "sliding_window" in vars(config):  # A config whose layers differ in it refuses to give the attribute.
        return vars(config)["sliding_window"]
    return getattr(config, "sliding_window", None)


def _is_window(name: str, value: object, max_length: int) -> bool:
    if type(value) is not int or value <= NARROW:
        return False
    # Llama 4 scales queries by their place in the whole batch, beyond `floor_scale`, however short the sequences are.
    return name == "floor_scale" or (value < max_length and name.endswith(_SPANS))


@contextmanager
def narrowed_windows(model: PreTrainedModel, max_length: int) -> Iterator[None]:
    """Narrow the windows for the length of the block: the configs', and the copies that layers keep."""
    by_id = {id(module.config): module.config for module in model.modules() if isinstance(module, PreTrainedModel)}
    stated = {_sliding_window(config) for config in by_id.values()}
    changes: list[tuple[object, str, int]] = [(boundaries, "LONGEST_BLOCK", NARROW)]  # So that scans hand on states.
    for holder in (*by_id.values(), *model.modules()):
        for name, value in vars(holder).items():
            if _is_window(name, value, max_length):
                counts_query = value not in stated and value - 1 in stated  # Which ModernBERT's config does not.
                changes.append((holder, name, NARROW + 1 if counts_query else NARROW))
    for config in by_id.values():
        if "local_attention" in vars(config) and _is_window("window", _sliding_window(config), max_length):
            changes.append((config, "local_attention", 2 * NARROW))  # It counts the tokens on both sides.
    originals = [(holder, name, vars(holder)[name]) for holder, name, _ in changes]
    try:
        for holder, name, value in changes:
            setattr(holder, name, value)
        yield
    finally:
        for holder, name, value in originals:
            setattr(holder, name, value)
