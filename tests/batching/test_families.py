"""Sequences with a common prefix go to one rank, the computed work is level, and no rank reads the whole step."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, local

import numpy as np
import pytest
import torch
import transformers

from padless.batching.assignment import BatchLayout, assign_to_ranks
from padless.batching.families import Sketch, assign_families
from padless.batching.sharing import Sharing, Stems
from padless.batching.step import read_step
from padless.planning.account import select
from padless.planning.mixture import Mixture, Part
from padless.planning.plan import Plan
from padless.tasks.causal.data import DATA_SPEC, CausalSplitter
from tests.support import counting, jsonl, stored
from tests.trees import host_batch, lines_of

SHARING = Sharing(head_share=0)
LAYOUT = BatchLayout(4096, sharing=SHARING)


def families(seed, prompt, documents, document, questions):
    """Questions of 20 to 200 tokens on each document, all behind one prompt."""
    draws = np.random.default_rng(seed)
    start = draws.integers(9000, size=prompt)
    all_ids = []
    for _ in range(documents):
        context = np.append(start, draws.integers(9000, size=draws.integers(document // 2, document + 1)))
        all_ids += [np.append(context, draws.integers(9000, size=draws.integers(20, 200))) for _ in range(questions)]
    return [all_ids[number] for number in draws.permutation(len(all_ids))]


def tree_size(all_ids):
    nodes = {}
    for ids in all_ids:
        node = -1
        for token in ids.tolist():
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def assigned(all_ids, world_size):
    """Each rank's lines by length alone, and by prefix."""
    host = host_batch([(ids, np.ones(len(ids), bool)) for ids in all_ids])
    lines = lines_of(host)
    by_length = assign_to_ranks(lines, LAYOUT, world_size)
    sketches = [Sketch.of(Stems.of(host[share], lines[share], SHARING)) for share in by_length]
    return by_length, assign_families(lines, by_length, sketches, LAYOUT).shares


@pytest.mark.parametrize(
    ("prompt", "documents", "document", "questions"),
    [(0, 40, 600, 6), (500, 40, 600, 6), (0, 3, 400, 200), (0, 12, 600, 40), (1000, 300, 0, 1)],
)
def test_families_stay_together_and_ranks_compute_alike(prompt, documents, document, questions):
    all_ids = families(0, prompt, documents, document, questions)
    _, shares = assigned(all_ids, 8)
    assert sorted(np.concatenate(shares)) == list(range(len(all_ids)))
    slowest = max(tree_size([all_ids[line] for line in share]) for share in shares)
    assert slowest < 1.12 * (prompt + (tree_size(all_ids) - prompt) / 8)


def test_control_lengths_alone_scatter_the_families():
    all_ids = families(0, 0, 40, 600, 6)
    by_length, _ = assigned(all_ids, 8)
    assert max(tree_size([all_ids[line] for line in share]) for share in by_length) > 1.8 * tree_size(all_ids) / 8


def test_sequences_with_nothing_in_common_keep_their_ranks():
    by_length, shares = assigned(families(0, 0, 100, 300, 1), 4)
    assert shares is by_length


def test_ranks_that_ask_each_other_read_a_part_and_get_what_one_that_reads_all_does(monkeypatch):
    records = [{"input_ids": ids.tolist()} for ids in families(0, 100, 24, 200, 4)]
    store = stored(jsonl("a.jsonl", records), stock=transformers.AutoTokenizer.from_pretrained(counting()))
    data = select(store, DATA_SPEC.store_splitter(store, 4096))
    arguments = (Mixture([Part(data)]), Plan(data.selection, 10**6, 0).step(0), LAYOUT, torch.device("cpu"))
    world_size = 8
    expected = [read_step(*arguments, rank, world_size) for rank in range(world_size)]

    mine, values, barrier, read = local(), [None] * world_size, Barrier(world_size, timeout=60), CausalSplitter.read

    def counted_read(splitter, store, sequences):
        mine.tokens += sequences.sizes.sum()
        return read(splitter, store, sequences)

    def all_gather(value):
        values[mine.rank] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def as_rank(rank):
        mine.rank, mine.tokens = rank, 0
        return read_step(*arguments, rank, world_size, all_gather), mine.tokens

    monkeypatch.setattr(CausalSplitter, "read", counted_read)
    with ThreadPoolExecutor(world_size) as threads:
        for (step, tokens), alone in zip(threads.map(as_rank, range(world_size)), expected, strict=True):
            assert tokens < 2.5 * step.tokens / world_size
            assert [batch.input_ids.tolist() for batch in step] == [batch.input_ids.tolist() for batch in alone]
            assert step.computed_tokens == alone.computed_tokens < step.tokens / 2
