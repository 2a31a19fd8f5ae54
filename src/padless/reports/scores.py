"""An evaluation's scores: the keys that each has in JSON, and the same in words."""

import math
from collections.abc import Mapping
from typing import Any

from padless.reports.terminal import count

_OF_TEXTS = {"bleu": "BLEU", "chrf": "chrF", "command": "command"}


def with_usual_keys(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scores with every key that an evaluation always has, whether or not its task gives that one."""
    usual: dict[str, Any] = {
        "loss": None,  # The mean over all targets, in nats.
        "perplexity": None,
        "targets": 0,
        "accuracy": None,  # The share of the targets that the model ranks first.
        "pairs": 0,
        "next_sentence_loss": None,
        "next_sentence_accuracy": None,
        "bleu": None,
        "chrf": None,
        "command": None,  # What --score-command printed.
        "signatures": {},  # sacreBLEU's.
        "sets": {},  # The scores of each, where the held-out data is several named sets.
    }
    return usual | dict(scores)


def describe_score(scores: Mapping[str, Any]) -> str:
    """Return one line. The scores may have been through JSON, where a number that is not finite is null."""
    loss = math.nan if scores["loss"] is None else scores["loss"]
    parts = [f"loss {loss:.4f}"]
    if scores["perplexity"] is not None:
        parts.append(f"perplexity {scores['perplexity']:,.2f}")
    if scores["accuracy"] is not None:
        parts.append(f"accuracy {scores['accuracy']:.2%}")
    usual = with_usual_keys({"step": None})
    for name, value in scores.items():
        if name not in usual and isinstance(value, int | float):
            parts.append(f"{name} {value:.4g}")
    text = f"{', '.join(parts)}, over {count(scores['targets'], scores.get('unit', 'target'))}"
    if scores["pairs"]:
        pair_loss = math.nan if scores["next_sentence_loss"] is None else scores["next_sentence_loss"]
        text += f"; next sentence: loss {pair_loss:.4f}, accuracy {scores['next_sentence_accuracy']:.2%}, "
        text += f"over {count(scores['pairs'], 'pair')}"
    for key, name in _OF_TEXTS.items():
        if scores[key] is not None:
            text += f"; {name} {scores[key]:.4g}"
    return text
