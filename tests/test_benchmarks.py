"""The arithmetic behind the benchmarks' figures."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import architectures, corpora, data, peers, planning
from benchmarks.runs import covered
from benchmarks.work import work_of
from benchmarks.workloads import Workload
from padless.batching.assignment import BatchLayout
from padless.batching.sharing import Sharing

TINY = Workload(corpora.RANDOM_DOCUMENTS, architectures.SMOL.tiny(vocab_size=50))


def trained_from(first_target, ids):
    return {"input_ids": ids, "labels": [-100] * first_target + ids[first_target:]}


def test_the_flops_of_a_sequence_are_those_that_torch_counts_less_the_masked_half_of_attention():
    ids = list(range(20))
    model = TINY.architecture.model("cpu")
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([ids]), logits_to_keep=5).logits.sum().backward()
    counted = counter.get_flop_counts()["Global"]
    rotary = 2 * 20 * model.config.head_dim // 2  # The angles, which some versions get from a product.
    expected = counted[torch.ops.aten.mm] + counted[torch.ops.aten.bmm] / 2
    assert work_of(TINY, [[trained_from(15, ids)]]).flops == pytest.approx(expected, abs=rotary)


def test_a_tree_has_each_prefix_of_a_step_once():
    first_step = [[1, 2, 3, 4], [7, 8], [1, 2, 5], [1, 2, 3, 4], [1, 2]]
    steps = [first_step, [[1, 2, 3]]]
    work = work_of(TINY, [[trained_from(1, ids) for ids in step] for step in steps])
    prefixes = [{tuple(ids[: end + 1]) for ids in step for end in range(len(ids))} for step in steps]
    assert work.tokens == 18
    assert work.tree_tokens == sum(map(len, prefixes))


def test_the_tree_of_a_trace_takes_the_flops_of_its_calls_merged():
    calls = [trained_from(2, [1, 2, 3]), trained_from(5, [1, 2, 3, 4, 5, 6]), trained_from(1, [1, 9])]
    merged = peers.merge_calls(calls[:2])
    assert merged == [{"input_ids": [1, 2, 3, 4, 5, 6], "labels": [-100, -100, 3, -100, -100, 6]}]
    assert peers.merge_calls(calls) == [*merged, calls[2]]
    work = work_of(TINY, [calls[:2]])
    assert work.flops_of(computed_tokens=6) == work_of(TINY, [merged]).flops < work.flops_of(computed_tokens=9)


def test_kernels_that_overlap_count_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_simulated_ranks_agree_on_the_step_while_one_reads_only_a_part(tmp_path):
    store = data.store_of_ids(planning.documents(200, 8, 16384), tmp_path)
    layout = BatchLayout(4096, sharing=Sharing())
    shared = planning.measure(store, layout, 16384, world_size=4)
    unshared = planning.measure(store, replace(layout, sharing=None), 16384, world_size=4)
    assert shared.step.targets == unshared.step.targets == store.ledger.tokens - len(store)
    assert shared.step.computed_tokens < unshared.step.computed_tokens == store.ledger.tokens
    assert 0 < unshared.tokens_read < shared.tokens_read < store.ledger.tokens
