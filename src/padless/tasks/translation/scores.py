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
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def corpus_scores(names: Collection[str], texts: list[str], references: list[str]) -> dict[str, Any]:
    """Return sacreBLEU's BLEU and chrF, where `names` has them, and their "signatures"."""
    import sacrebleu

    tokenize = _bleu_tokenizer(references)
    bleu = sacrebleu.BLEU(force=True, tokenize=tokenize)
    if all(len(bleu.tokenizer(line).split()) < bleu.max_ngram_order for line in references):
        bleu = sacrebleu.BLEU(force=True, tokenize=tokenize, effective_order=True)  # Or a perfect one would score 0.
    metrics = {"bleu": bleu, "chrf": sacrebleu.CHRF()}
    scores = {name: metrics[name].corpus_score(texts, [references]).score for name in names if name in metrics}
    return scores | {"signatures": {name: str(metrics[name].get_signature()) for name in scores}}


def _bleu_tokenizer(references: list[str]) -> str:
    """Return the name of the sacreBLEU tokenizer that suits the references' script."""
    text = " ".join(references)
    unspaced = len(_UNSPACED.findall(text))
    spaced_words = len(regex.findall(r"\w+", _UNSPACED.sub(" ", text)))
    if unspaced <= spaced_words:
        return "13a"
    return "zh" if len(_HAN.findall(text)) >= _HAN_IN_CHINESE * unspaced else "char"


def command_score(command: str, translations: bytes) -> float:
    """Return the number that the command prints last. It runs with no shell, and its last argument is a file's path."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "translations.txt")
        file.write_bytes(translations)
        try:
            arguments = [*shlex.split(command), str(file)]
            process = subprocess.run(
                arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
        except (OSError, ValueError) as error:
            raise _failure(command, f"could not be started ({cause(error)})") from None
    if process.returncode:
        last_errors = textwrap.shorten(process.stderr[-300:], 300)
        raise _failure(command, f"ended with status {process.returncode} ({last_errors!r})")
    last_line = process.stdout.strip().rpartition("\n")[2].strip()
    if not _NUMBER.fullmatch(last_line):
        raise _failure(command, f"printed no number alone on its last line ({textwrap.shorten(last_line, 80)!r})")
    return float(last_line)


def _failure(command: str, fault: str) -> ScoringFailed:
    return ScoringFailed(f"--score-command {command}: {fault}. Mend it; the same command then goes on from here.")
