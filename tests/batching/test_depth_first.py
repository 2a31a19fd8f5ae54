"""How a rank's sequences become trunks and branches, and how the ranks' passes are kept in step."""

import numpy as np
import pytest

from padless.batching.assignment import BatchLayout
from padless.batching.depth_first import Role
from padless.batching.planned_batch import common_roles, with_fillers
from padless.batching.sharing import Sharing
from tests.trees import FILLER, planned, random_tree, tree_tokens

DRAWS = np.random.default_rng(0)


def fresh(length):
    return DRAWS.integers(50_000, size=length)


def batches_of(all_ids, micro_tokens, **sharing):
    sequences = [(ids, np.arange(len(ids)) >= len(ids) - 20) for ids in all_ids]
    return planned(sequences, BatchLayout(micro_tokens, sharing=Sharing(**sharing)))


def computed(batch):
    return 0 if batch.closes else int(batch.tree.lengths.sum() if batch.tree else len(batch.host.ids))


def peak_memory(batches, key_memory):
    """The most tokens that are alive at once, with the keys that the running micro-batch gathers."""
    held = peak = 0
    for batch in batches:
        keys = len(batch.tree.path_places()) if batch.tree and batch.tree.shares else 0
        peak = max(peak, held + computed(batch) + key_memory * keys)
        held += batch.opens.size if batch.opens else -batch.closes.size if batch.closes else 0
    return peak


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("micro_tokens", [64, 600, 10**6])
def test_every_sequence_runs_once_within_the_memory_of_a_micro_batch_or_the_longest(seed, micro_tokens):
    sequences = random_tree(seed, count=60, longest_suffix=100, vocabulary=50_000)
    batches = planned(sequences, BatchLayout(micro_tokens, sharing=Sharing(key_memory=0.05)))
    assert sorted(example for batch in batches for example in batch.origin.examples) == list(range(60))
    longest = max(len(ids) for ids, _ in sequences)
    assert peak_memory(batches, 0.05) <= max(micro_tokens, 1.05 * longest) + micro_tokens / 4
    tree = tree_tokens(ids for ids, _ in sequences)
    assert tree <= sum(map(computed, batches)) < 1.15 * tree
    assert sum(batch.tokens_saved for batch in batches) == sum(len(ids) for ids, _ in sequences) - sum(
        map(computed, batches)
    )


def test_memory_follows_the_longest_path_however_large_the_tree():
    prompt, documents = fresh(1000), [fresh(500) for _ in range(20)]
    all_ids = [np.concatenate([prompt, document, fresh(100)]) for document in documents for _ in range(10)]
    batches = batches_of(all_ids, 400, key_memory=0, trunk_memory=1)
    assert sum(map(computed, batches)) == 1000 + 20 * 500 + 200 * 100
    assert peak_memory(batches, 0) == 1600


def test_gathered_keys_count_against_a_micro_batch():
    prompt = fresh(990)
    all_ids = [np.append(prompt, fresh(10)) for _ in range(200)]
    assert len(batches_of(all_ids, 4096, key_memory=0)) == 1
    batches = batches_of(all_ids, 4096, key_memory=0.1)
    assert (peak_memory(batches, 0.1) <= 4096, sum(map(computed, batches))) == (True, tree_tokens(all_ids))


def test_calls_that_continue_one_another_cost_their_longest_in_one_pass():
    trace = fresh(5000)
    batches = batches_of([trace[: 100 * calls] for calls in range(1, 51)], 1024, key_memory=0.03)
    assert list(map(computed, batches)) == [5000]


def test_the_turns_of_a_chat_that_rewrites_its_history_get_one_trunk():
    history = fresh(4000)
    all_ids = [np.append(history[: 200 * turn], fresh(150)) for turn in range(1, 21)]
    batches = batches_of([*all_ids, fresh(6000)], 1024, key_memory=0.03)
    assert sum(batch.opens is not None for batch in batches) == 1
    assert sum(map(computed, batches)) == tree_tokens(all_ids) + 6000


@pytest.mark.parametrize(("prefix", "length"), [(0, 100), (4, 100), (30, 4000)])
def test_a_prefix_that_does_not_pay_is_not_shared(prefix, length):
    start = fresh(prefix)
    batches = batches_of([np.append(start, fresh(length + number)) for number in range(20)], 10**6)
    assert [batch.tree for batch in batches] == [None]
    assert batches[0].host.lengths.tolist() == [prefix + length + number for number in range(19, -1, -1)]


@pytest.mark.parametrize("seed", range(20))
def test_all_ranks_get_the_same_passes_and_keep_their_own_in_order(seed):
    layout = BatchLayout(24, sharing=Sharing(least_prefix=1))
    of_ranks = [planned(random_tree(4 * seed + rank, count=5 + 6 * rank), layout) for rank in range(3)] + [[]]
    roles = common_roles([tuple(batch.role for batch in own) for own in of_ranks])
    assert Role.OPENS in roles
    for own in of_ranks:
        batches = with_fillers(own, roles, FILLER)
        assert [batch.role for batch in batches] == roles
        assert [id(batch) for batch in batches if id(batch) in map(id, own)] == list(map(id, own))
        open_trunks = []
        for batch in batches:
            assert not batch.closes or open_trunks.pop() is batch.closes
            assert not batch.tree or batch.tree.trunk in [None, *open_trunks]
            open_trunks += [batch.opens] if batch.opens else []
        assert not open_trunks
