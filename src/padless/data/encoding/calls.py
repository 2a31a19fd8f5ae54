"""A logged call of OpenAI's Chat Completions API: its request, and the answers that its response holds."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass

from padless.data.encoding.fields import Fields, as_number, decoded, is_blank, refusal, shown, tidied
from padless.data.encoding.messages import Message
from padless.data.readers.record import FAILED, NO_RESPONSE, tidy
from padless.errors import RecordError

_STATUS = ("error", "status_code", "status")  # Of a record, of a response, or of its body.
_OF_A_CALL = ("request", "response", "custom_id", "body", *_STATUS)
# The values of `finish_reason` with which a model ended its own answer, as OpenAI and other servers spell them.
_FINISHED = ("stop", "tool_calls", "function_call", "tool_use", "end_turn", "stop_sequence", "eos", "eos_token")
_EVENTS = ("data:", "event:")  # How a stream of server-sent events begins.
_BY_FLAGS = "If it is the answer itself, pass --prompt-field request.messages --answer-field response"
_ONLY_CHAT = "and padless reads only Chat Completions"


@dataclass(frozen=True)
class Call:
    request: Fields  # Its body.
    answers: list[Fields]  # The message of each choice that the model finished.
    lost: list[str]  # Why the call, or each other choice, has no such answer.


def call_fields(record: Fields, ignored: Collection[str]) -> Fields | None:
    """Return the fields that tell of a logged call, or None if the record is no such thing."""
    fields = {tidy(name): value for name, value in record.items() if tidy(name) in _OF_A_CALL}
    if "custom_id" in fields and "response" in fields:  # A batch's input and output, which someone has joined.
        fields.setdefault("request", fields.get("body"))
    request = fields.get("request")
    is_object = isinstance(request, dict) or (isinstance(request, str) and request.lstrip().startswith("{"))
    if not is_object or fields.keys().isdisjoint(("response", *_STATUS)):
        return None
    return {name: value for name, value in fields.items() if name not in _STATUS or name not in ignored}


def read_call(fields: Fields) -> Call:
    """Return the call in a record's "request" and "response". Raise `RecordError` for a call of another API."""
    if _has_failed(fields):
        return Call({}, [], [FAILED])
    if is_blank(fields.get("response")):
        return Call({}, [], [NO_RESPONSE])
    if isinstance(fields["response"], str) and not fields["response"].lstrip().startswith(("{", "[", *_EVENTS)):
        raise RecordError(f'its "response" is text, and no completion. {_BY_FLAGS}')
    envelope = _object(fields["response"], "response")
    if _has_failed(envelope):
        return Call({}, [], [FAILED])
    response = _body(envelope, "response")
    if _has_failed(response):
        return Call({}, [], [FAILED])
    request = _body(_object(fields["request"], "request"), "request")
    request |= _object(request.pop("extra_body", None), "extra_body")  # OpenAI's client sends these with the others.
    _check_is_chat(request, response)

    answers = []
    lost = []
    for choice in _choices(response):
        reason = tidy(choice.get("finish_reason") or "stop")
        if reason in _FINISHED:
            answers.append(_object(choice["message"], "message") | {"role": "assistant"})
        else:
            lost.append(f"finish_reason {reason[:40]}")
    return Call(request, answers, lost if answers or lost else [NO_RESPONSE])


def check_is_no_prefill(request: Fields, last: Message) -> None:
    """Refuse a call whose response goes on with the request's `last` message, and so is no turn of its own."""
    if last["role"] != "assistant":
        return
    for name, fields in (("continue_final_message", request), ("prefix", last), ("partial", last)):
        if fields.get(name):
            raise refusal(name, "makes the response the rest of a message", "Leave such calls out")


def as_history(message: Message, template: str) -> Message:
    """Return a request's message as context alone. A template that knows no `developer` gets that as `system`."""
    history = {name: value for name, value in message.items() if name not in ("weight", "untrained")}
    if message["role"] == "developer" and "developer" not in template:
        history["role"] = "system"
    return history


def trace_of(messages: list[Message]) -> int:
    """Return a 64-bit key, never 0, of a request's opening: its messages before the first answer to a user.

    Every call that continues this one has the same. The tools play no part, as an agent may change them on its way.
    """
    opening = []
    has_question = False
    for message in messages:
        if has_question and message["role"] == "assistant":
            break
        has_question = has_question or message["role"] == "user"
        opening.append((message["role"], message["content"]))
    digest = hashlib.blake2b(json.dumps(opening).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) or 1


def _object(value: object, name: str) -> Fields:
    """Return the fields of an object, which may be blank or written out as JSON."""
    if is_blank(value):
        return {}
    if isinstance(value, str) and value.lstrip().startswith(_EVENTS):
        raise _streamed()
    value = decoded(value, f'its "{name}"')
    if isinstance(value, list) and value and isinstance(value[0], dict) and "choices" in value[0]:
        raise _streamed()
    if not isinstance(value, dict):
        raise RecordError(f'its "{name}" is {shown(value)}, not an object. Log it as the API has it')
    return tidied(value)


def _body(envelope: Fields, name: str) -> Fields:
    return envelope if envelope.get("body") is None else _object(envelope["body"], f"{name}.body")


def _has_failed(fields: Fields) -> bool:
    if fields.get("error") or fields.get("object") == "error":
        return True
    codes = (as_number(fields.get(name)) for name in ("status_code", "status"))
    return any(code is not None and code >= 300 for code in codes)


def _streamed() -> RecordError:
    return RecordError("its response is a stream of chunks. Log the whole completion that they add up to")


def _check_is_chat(request: Fields, response: Fields) -> None:
    if request.get("messages") is not None:
        if response.get("choices") is None and "stop_reason" in response:
            raise RecordError(f"this is a call of Anthropic's Messages API, {_ONLY_CHAT}. Convert it")
    elif request.get("input") is not None and response.get("output") is not None:
        raise RecordError(f'this is a call of the Responses API ("input" and "output"), {_ONLY_CHAT}. Convert it')
    elif request.get("prompt") is not None:
        raise RecordError(
            f'this is a call of the legacy Completions API ("prompt"), {_ONLY_CHAT}. '
            'Write it as {"prompt": ..., "completion": ...}'
        )
    else:
        raise RecordError(f'its request has no "messages" among {shown(list(request))}, {_ONLY_CHAT}. Leave it out')


def _choices(response: Fields) -> list[Fields]:
    written = response.get("choices")
    if not isinstance(written, list):
        raise RecordError(f'its response has no list of "choices" among {shown(list(response))}. {_BY_FLAGS}')
    choices = [_object(choice, "choices") for choice in written]
    for choice in choices:
        if choice.get("message") is None and choice.get("delta") is not None:
            raise _streamed()
        if "message" not in choice and tidy(choice.get("finish_reason") or "stop") in _FINISHED:
            raise RecordError(f'a choice has no "message" among {shown(list(choice))}. Log the whole response')
    return choices
