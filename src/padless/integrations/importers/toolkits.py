"""What the importers of translation toolkits share."""

from typing import Any

from padless.integrations.importers.settings import Settings

WORDS_IN_A_SENTENCE = 25  # For an estimate, where a batch is counted in sentences.
EVERY_WORD = 2**30  # As the size of a vocabulary.
_POSITIONS = 1024  # Of the preset.


def say_step(given: Settings, tokens: int, reckoning: str, *, is_estimate: bool) -> None:
    opening = "an estimate: about " if is_estimate else ""
    given.notes.insert(0, f"{opening}{tokens:,} target tokens per update = {reckoning}.")


def ending(given: Settings, epochs: list[int], steps: list[int]) -> dict[str, Any]:
    """Return the flags for the earliest of these limits, of which 0 is none."""
    flags = {"epochs": min(filter(None, epochs), default=None), "steps": min(filter(None, steps), default=None)}
    if not any(flags.values()):
        given.notes.append(
            "no last epoch or update is given, and padless needs one: 10 epochs, unless you give --epochs."
        )
    return flags


def sublayers(given: Settings, before: str, after: str, dropout: float) -> dict[str, Any]:
    """Return the model's entries for the steps around a sublayer: (d)ropout, (n)orm, and (a)dd or (r)esidual."""
    is_pre_norm = "n" in before
    allowed_before = ("n", "nd") if is_pre_norm else ("", "d")
    usual_after = "da" if is_pre_norm else "dan"
    allowed_after = [usual_after]
    if not dropout:
        allowed_after.append(usual_after.removeprefix("d"))
    if before not in allowed_before or after.replace("r", "a") not in allowed_after:
        kind = "a norm precedes" if is_pre_norm else "a norm follows"
        given.lose(
            f"transformer-preprocess {before!r}, transformer-postprocess {after!r}",
            f"dropout and then the residual follow each sublayer, and {kind} them",
        )
    return {"normalize_before": is_pre_norm, "dropout": dropout, "input_dropout": dropout if "d" in before else 0.0}


def tables(given: Settings, what: str, *, ties_source: bool, ties_output: bool, is_pre_norm: bool) -> dict[str, bool]:
    """Return the model's entries for whether the source's embeddings, and the output layer, are the target's."""
    if ties_source and ties_output:
        return {"tie_word_embeddings": True}
    if ties_output and not is_pre_norm:
        return {"tie_word_embeddings": True, "share_encoder_decoder_embeddings": False}
    if ties_output:
        given.lose(what, "a pre-norm model ties all its tables or none, so the source's embeddings are tied too")
        return {"tie_word_embeddings": True}
    if ties_source:
        given.lose(what, "the output layer is its own, as asked, but then source and target have a table each")
    return {"tie_word_embeddings": False, "share_encoder_decoder_embeddings": False}


def positions(max_length: int) -> dict[str, int]:
    """Return the model's entry for its sinusoids, if the preset has too few."""
    return {"max_position_embeddings": max_length} if max_length > _POSITIONS else {}


def say_separate_vocabs(given: Settings) -> None:
    given.notes.append(
        "the two vocabularies share one table of ids, so the output layer scores the source's words too."
    )
