"""Shared prefixes through FlashAttention, and through the groups where that cannot serve."""

import pytest

from tests.gpu.support import update
from tests.runs import column
from tests.support import jsonl, relative, save_model
from tests.trees import prompted_chats


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("bf16", 0.03)])  # A few roundings of 2^-8.
@pytest.mark.parametrize("micro_tokens", [48, 2048])
def test_a_tree_gives_the_update_of_whole_sequences_on_a_cpu(precision, limit, micro_tokens):
    options = {"model": save_model("start", "mistral"), "data": jsonl("a.jsonl", prompted_chats()), "steps": 1}
    expected = update("plain", "cpu", share_prefixes=False, **options)
    found = update("run", "cuda", precision=precision, micro_tokens=micro_tokens, **options)
    assert column("computed_tokens")[0] < column("tokens")[0] / 2
    assert relative(found, expected) < limit


def test_a_hybrids_scans_go_on_from_the_states_of_a_trunk():
    options = {"model": save_model("start", "qwen3_5_text"), "data": jsonl("a.jsonl", prompted_chats(6)), "steps": 1}
    expected = update("plain", "cpu", share_prefixes=False, **options)
    found = update("run", "cuda", precision="fp32", micro_tokens=48, **options)
    assert column("computed_tokens")[0] < 0.7 * column("tokens")[0]
    assert relative(found, expected) < 1e-4
