"""A record's fields: their names and values as people write them, and those that change what the record means.

Such a field is honoured or refused by name, in a record, a message and a part of one alike. Any other is only listed.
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
    """The error for a field that padless cannot honour."""
    return RecordError(f'its "{name}" {reason}. {remedy}; if it means nothing, pass --ignore-fields {name}')


def is_switched_on(fields: Fields, names: Collection[str] = SWITCHES) -> bool | None:
    """Whether the fields ask for their record, message or part to be trained. None if they do not say."""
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
                "makes this preference data, and padless has no preference loss",
                "To fine-tune on the better answers, name them with --prompt-field and --answer-field",
            )
        if name in MEDIA:
            raise refusal(name, "is not text, so the answer would be trained blind", "Leave such records out")
        if name in VERDICTS and tidy(value) in ("false", "no"):
            raise refusal(name, f"is {shown(value)}, which marks a bad answer", "Leave such records out")
        if name in VERDICTS and as_number(value) in (0, -1):
            # No `RecordError`, which --on-error skip would pass over, and so drop a whole class.
            raise UserError(
                f'its "{name}" is {shown(value)}, which marks either a bad answer or a class. Write false for a bad '
                f"answer, or pass --ignore-fields {name}."
            )


def ignored_names(given: Iterable[str] | None) -> frozenset[str]:
    """The fields that --ignore-fields stands for: one name of reasoning, or one side of a comparison, brings the rest.

    The ledger lists a message's field as `messages.score`, and that serves too.
    """
    names = frozenset(tidy(name) for path in given or () for name in (path, path.rpartition(".")[2]))
    return names.union(*(kind for kind in (REASONING, PREFERENCES) if not names.isdisjoint(kind)))


def tidied(fields: Mapping[str, Any], ignored: Collection[str] = ()) -> Fields:
    """The fields under their tidy names, less those that are `ignored`."""
    named = {tidy(name): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise RecordError(f"two of the fields {shown(list(fields))} differ only in case or spaces. Keep one")
    return {name: value for name, value in named.items() if name not in ignored} if ignored else named


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | dict) and not value)


def as_number(value: Any) -> float | None:
    """Of a number or a truth value, which a table holds as text. None for anything else."""
    try:
        return float(_WORDS.get(tidy(value), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise RecordError(f"{what} is {shown(value)}, not text. Make it a string")
    return value


def decoded(value: Any, what: str) -> Any:
    """A list or an object may be stored as a string of JSON, as it must be in CSV."""
    return parse_json(value, _INNER_DEPTH, what) if isinstance(value, str) else value


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)[:80]
