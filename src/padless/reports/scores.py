"""A held-out score in words."""

import math
from collections.abc import Mapping
from typing import Any

from padless.reports.terminal import count


def describe_score(score: Mapping[str, Any]) -> str:
    """From its fields, in which JSON has made a number that is not finite null."""
    found = {name: math.nan if value is None else value for name, value in score.items()}
    text = "loss {loss:.4f}, perplexity {perplexity:,.2f}, accuracy {accuracy:.2%}, ".format_map(found)
    text += f"over {count(score['targets'], 'target')}"
    if score["pairs"]:
        text += "; next sentence: loss {next_sentence_loss:.4f}, accuracy {next_sentence_accuracy:.2%}, ".format_map(
            found
        )
        text += f"over {count(score['pairs'], 'pair')}"
    others = {"BLEU": score["bleu"], "chrF": score["chrf"], "command": score["command"]}
    return text + "".join(f"; {name} {value:.4g}" for name, value in others.items() if value is not None)
