"""Scores of translations: sacreBLEU's, and a user's own."""

import re
import shlex
import subprocess
import tempfile
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import regex

from padless.errors import cause
from padless.tasks.task import ScoringFailed

# Scripts that put no space between words. Unicode's class SA holds Thai, Lao, Khmer, Burmese and their kin.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}\p{Tibetan}\p{Yi}\p{Javanese}]")
_HAN = regex.compile(r"\p{Han}")
_HAN_IN_CHINESE = 0.9  # The least share of those characters. Japanese has far fewer.


def corpus_scores(names: Collection[str], texts: list[str], references: list[str]) -> dict[str, Any]:
    """sacreBLEU's BLEU and chrF, where `names` has them, with their signatures."""
    import sacrebleu

    tokenize = _bleu_tokenizer(references)
    bleu = sacrebleu.BLEU(force=True, tokenize=tokenize)
    if all(len(bleu.tokenizer(line).split()) < bleu.max_ngram_order for line in references):
        bleu = sacrebleu.BLEU(force=True, tokenize=tokenize, effective_order=True)  # Or a perfect one would score 0.
    metrics = {"bleu": bleu, "chrf": sacrebleu.CHRF()}
    scores = {name: metrics[name].corpus_score(texts, [references]).score for name in names if name in metrics}
    return scores | {"signatures": {name: str(metrics[name].get_signature()) for name in scores}}


def _bleu_tokenizer(references: list[str]) -> str:
    """The name of the sacreBLEU tokenizer that suits the references' script."""
    text = " ".join(references)
    unspaced = len(_UNSPACED.findall(text))
    spaced_words = len(regex.findall(r"\w+", _UNSPACED.sub(" ", text)))
    if unspaced <= spaced_words:
        return "13a"
    return "zh" if len(_HAN.findall(text)) >= _HAN_IN_CHINESE * unspaced else "char"


def command_score(command: str, translations: bytes) -> float:
    """No shell plays a part. The command gets a file's path as its last argument, and prints a number last."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "translations.txt")).write_bytes(translations)
        try:
            done = subprocess.run(
                [*shlex.split(command), file],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except (OSError, ValueError) as error:
            fault = f"could not be started ({cause(error)})"
        else:
            last = done.stdout.strip().rpartition("\n")[2].strip()
            if not done.returncode and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", last):
                return float(last)
            fault = f"printed no number alone on its last line ({textwrap.shorten(last, 80)!r})"
            if done.returncode:
                fault = f"ended with status {done.returncode} ({textwrap.shorten(done.stderr[-300:], 300)!r})"
    raise ScoringFailed(f"--score-command {command}: {fault}. Mend it; the same command then goes on from here.")
