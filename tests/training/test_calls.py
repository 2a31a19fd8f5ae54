"""Called from Python, padless says what the command says, and a signal keeps its meaning."""

import logging
import signal

import pytest

import padless
from padless.training.folder import RunFolder
from tests.runs import saved
from tests.support import chat, jsonl, sentence

CHATS = [chat("ping", "pong"), chat(sentence(60), "red"), chat("ping", "pong", sentence(60), "red"), chat("ping")]
DROPPED = "1 of 4 records are dropped: no assistant turn"
CUT = ("1 of 3 examples are cut to fit max_length", "1 of 3 examples are dropped to fit max_length")


@pytest.fixture
def data():
    return jsonl("a.jsonl", CHATS)


def warnings(caplog):
    ours = [record for record in caplog.records if record.name == "padless" and record.levelno >= logging.WARNING]
    return "\n".join(record.getMessage() for record in ours)


def test_train_logs_what_the_command_prints_and_warns_of_each_loss(llama, data, caplog, capsys):
    caplog.set_level(logging.INFO, "padless")
    padless.train(model=llama, data=data, out="run", max_length=40, steps=1, keep_last=0)
    assert [sentence for sentence in (DROPPED, *CUT, "a.jsonl:3") if sentence not in warnings(caplog)] == []
    assert [part for part in ("4 read = 3 kept", "packed: equal", "step 1/1") if part not in caplog.text] == []
    assert capsys.readouterr().out == ""


def test_prepare_and_loader_warn_of_their_losses(llama, data, caplog):
    store = padless.prepare(data, tokenizer=llama, out="store")
    assert DROPPED in warnings(caplog)
    padless.Loader(store, max_length=40)
    assert [sentence for sentence in CUT if sentence not in warnings(caplog)] == []


def test_a_stream_warns_by_its_first_step_and_not_in_later_passes(llama, data, caplog):
    stream = padless.Stream(data, tokenizer=llama, max_length=40, step_tokens=40)
    steps = iter(stream)
    next(steps)
    assert [sentence for sentence in (DROPPED, *CUT) if sentence not in warnings(caplog)] == []
    caplog.clear()
    list(steps), list(stream)
    assert warnings(caplog) == ""


def test_data_that_loses_nothing_brings_no_warning(llama, caplog):
    padless.Loader(padless.prepare(CHATS[:1], tokenizer=llama, out="store"))
    assert warnings(caplog) == ""


def test_a_missing_file_is_a_user_error():
    with pytest.raises(padless.UserError, match=r"absent\.yaml: No such file"):
        padless.train("absent.yaml")


@pytest.fixture
def handled():
    """The signals that reach the host's own handler of SIGTERM. Ctrl-C is as in an interactive Python."""
    received = []
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda number, _: received.append(number)}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield received
    assert {number: signal.signal(number, handler) for number, handler in before.items()} == handlers


def train_until(numbers, method, llama, monkeypatch):
    """Send the signals as the run's folder first has this method called."""
    original, left = getattr(RunFolder, method), list(numbers)

    def signalling(*arguments):
        while left:
            signal.raise_signal(left.pop())
        return original(*arguments)

    monkeypatch.setattr(RunFolder, method, signalling)
    return padless.train(model=llama, data=jsonl("a.jsonl", CHATS[:1]), out="run", steps=2)


@pytest.mark.parametrize(
    ("method", "presses", "checkpoints"),
    [("append_metrics", 1, [1]), ("write_model", 1, [2]), ("append_metrics", 2, [])],
)
def test_ctrl_c_saves_and_then_interrupts_and_a_second_does_not_wait(
    llama, handled, monkeypatch, method, presses, checkpoints
):
    with pytest.raises(KeyboardInterrupt):
        train_until([signal.SIGINT] * presses, method, llama, monkeypatch)
    assert saved() == checkpoints


def test_the_hosts_own_handler_is_called_after_the_save(llama, handled, monkeypatch, caplog):
    assert train_until([signal.SIGTERM], "append_metrics", llama, monkeypatch).model is None
    assert (handled, saved()) == ([signal.SIGTERM], [1])
    assert "Stopped by SIGTERM" in warnings(caplog)
