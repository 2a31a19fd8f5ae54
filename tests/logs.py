"""An agent's logged calls, as OpenAI's Chat Completions API has them."""

from tests.chats import TOOLS, assistant, user


def choice(message, finish_reason="stop"):
    blank = {"refusal": None, "annotations": [], "audio": None, "function_call": None, "tool_calls": None}
    return {"index": 0, "message": blank | message, "logprobs": None, "finish_reason": finish_reason}


def completion(*choices):
    return {"id": "chatcmpl-1", "object": "chat.completion", "model": "m", "choices": list(choices)}


def logged(messages, **request):
    """The call that gave the last of these messages."""
    *history, answer = messages
    reason = "tool_calls" if answer.get("tool_calls") else "stop"
    return {"request": {"model": "m", "messages": history, **request}, "response": completion(choice(answer, reason))}


def calls_of(messages, **request):
    """A call for each assistant turn of a chat."""
    ends = [end for end, message in enumerate(messages, 1) if message["role"] == "assistant"]
    return [logged(messages[:end], **request) for end in ends]


def trace(task, calls):
    """The calls of a chat that begins with the words `task`."""
    messages = [{"role": "system", "content": "ping"}, user(task), assistant("red 0")]
    for number in range(1, calls):
        messages += [user(f"cat {number}"), assistant(f"red {number}")]
    return calls_of(messages)


def tool_call(number, reasoning=None):
    function = {"name": "look", "arguments": f'{{"n": {number}}}'}
    return assistant(
        None, reasoning, tool_calls=[{"id": f"call_000{number}", "type": "function", "function": function}]
    )


def tool_trace(reasoning=None):
    """Four calls: two of a tool, an answer, and the answer to a second question."""
    messages = [user("cat")]
    for number in (1, 2):
        result = {"role": "tool", "tool_call_id": f"call_000{number}", "content": "blue"}
        messages += [tool_call(number, reasoning), result]
    messages += [assistant("red", reasoning), user("dog"), assistant("green", reasoning)]
    return calls_of(messages, tools=TOOLS)
