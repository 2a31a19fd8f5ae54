"""A record's fields: their names and values as people write them, and those that change what the record means.

Such a field is honored or refused by name, in a record, a message and a part of one alike. Any other is only listed.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from padless.data.readers.record import parse_json, tidy
from padless.errors import RecordError, UserError

Fields = dict[str, Any]

# Whether something is trained, by the names that other trainers use. On a record, `loss` is more often a score.
RECORD_SWITCHES = frozenset({"weight", "loss_weight", "sample_weight", "loss_scale", "train"})
SWITCHES = RECORD_SWITCHES | {"training", "loss", "loss_mask", "step_loss_mask", "masked"}
REASONING = ("reasoning_content", "thinking", "reasoning")  # Each is what some template reads.
VERDICTS = frozenset({"label", "kto_tag"})
PREFERRED = frozenset({"chosen", "text_chosen", "chosen_response", "preferred_output"})
PREFERENCES = PREFERRED | {
    "rejected",
    "text_rejected",
    "rejected_response",
    "non_preferred_output",
    "rejected_messages",
}
MEDIA = frozenset(
    {"image", "images", "image_url", "image_path", "video", "videos", "audio", "audios", "attachments", "pixel_values"}
)
_WORDS = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
_INNER_DEPTH = 100


def refusal(name: str, reason: str, remedy: str) -> RecordError:
    """Return the error for a field that padless cannot honor."""
    return RecordError(f'its "{name}" {reason}. {remedy}; if it means nothing, pass --ignore-fields {name}')


def is_switched_on(fields: Fields, names: Collection[str] = SWITCHES) -> bool | None:
    """Return whether the fields ask for their record, message or part to be trained, or None if they do not say."""
    answers = []
    for name in sorted(fields.keys() & names):
        if is_blank(fields[name]):
            continue
        number = as_number(fields[name])
        if number not in (0, 1):
            raise refusal(name, f"is {shown(fields[name])}, and a target is either trained or not", "Give 0 or 1")
        answers.append(number == (0 if name == "masked" else 1))
    return all(answers) if answers else None


def check_is_an_example(fields: Fields) -> None:
    """Refuse what a model should not imitate: one side of a comparison, a bad answer, or an answer to a picture."""
    for name in sorted(fields.keys() & (PREFERENCES | VERDICTS | MEDIA)):
        value = fields[name]
        if is_blank(value):
            continue
        if name in PREFERENCES and as_number(value) is None:
            raise refusal(
                name,
                "makes this preference data",
                "Give --task preference or --task reward or, to fine-tune on the better answers, name them with "
                "--prompt-field and --answer-field",
            )
        if name in MEDIA:
            raise refusal(name, "is not text, so the answer would be trained blind", "Leave such records out")
        if name in VERDICTS and tidy(value) in ("false", "no"):
            remedy = "Leave such records out, or give --task preference --loss kto"
            raise refusal(name, f"is {shown(value)}, which marks a bad answer", remedy)
        if name in VERDICTS and as_number(value) in (0, -1):
            # No `RecordError`, which --on-error skip would pass over, and so drop a whole class.
            raise UserError(
                f'its "{name}" is {shown(value)}, which marks either a bad answer or a class. Write false for a bad '
                f"answer, or pass --ignore-fields {name}. To train on the class, give --task classification."
            )


def ignored_names(paths: Iterable[str] | None) -> frozenset[str]:
    """Return the fields that --ignore-fields stands for.

    One name of reasoning, or one side of a comparison, brings the others with it.
    """
    names: set[str] = set()
    for path in paths or ():
        names.add(tidy(path))
        names.add(tidy(path.rpartition(".")[2]))  # The ledger lists a message's field as `messages.score`.
    for family in (REASONING, PREFERENCES):
        if not names.isdisjoint(family):
            names.update(family)
    return frozenset(names)


def tidied(fields: Mapping[str, Any], ignored: Collection[str] = ()) -> Fields:
    """Return the fields under their tidy names, less those that are `ignored`."""
    named = {tidy(name): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise RecordError(f"two of the fields {shown(list(fields))} differ only in case or spaces. Keep one")
    return {name: value for name, value in named.items() if name not in ignored} if ignored else named


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | dict) and not value)


def as_number(value: Any) -> float | None:
    """Return the value of a number or a truth value, which a table holds as text, or None for anything else."""
    if isinstance(value, str):
        value = _WORDS.get(tidy(value), value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_text(value: object, what: str) -> str:
    """Return the value, which must be a string. `what` names it in the error."""
    if not isinstance(value, str):
        raise RecordError(f"{what} is {shown(value)}, not text. Make it a string")
    return value


def decoded(value: object, what: str) -> Any:
    """Return a string parsed as JSON, as CSV must hold a list or an object, and any other value unchanged."""
    return parse_json(value, _INNER_DEPTH, what) if isinstance(value, str) else value


def shown(value: object) -> str:
    """Return the start of the value as JSON, for a message."""
    return json.dumps(value, ensure_ascii=False, default=repr)[:80]
