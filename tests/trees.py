"""Sequences with common prefixes, and the micro-batches that share them."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F

from padless.batching.planned_batch import PlannedBatch, plan_batches
from padless.batching.step import filler_origin, origin_of
from padless.models.probing.measure import probe_loss
from padless.planning.host_batch import HostBatch
from padless.planning.sequences import Sequences
from tests.support import VOCABULARY, chat, sentence

FILLER = PlannedBatch(HostBatch.filler(), filler_origin())


def random_tree(seed, count=14, longest_suffix=12, vocabulary=VOCABULARY):
    """Pairs of ids and target flags. There are copies, prefixes of others and strangers, each with its own flags."""
    draws = np.random.default_rng(seed)
    all_ids = [draws.integers(vocabulary, size=2 * longest_suffix)]
    for number in range(1, count):
        parent = all_ids[draws.integers(number)]
        prefix = parent[: draws.integers(2, len(parent) + 1)]
        suffix = draws.integers(vocabulary, size=draws.integers(2, longest_suffix + 1))
        choices = [parent, prefix, suffix, np.append(parent, suffix), *[np.append(prefix, suffix)] * 4]
        all_ids.append(choices[number % len(choices)])
    draws.shuffle(all_ids)
    return [(ids, np.append(draws.random(len(ids) - 1) < 0.6, True)) for ids in all_ids]


def host_batch(sequences):
    ids, trained = (np.concatenate(part) for part in zip(*sequences, strict=True))
    return HostBatch.shifted(ids, trained, np.array([len(ids) for ids, _ in sequences]))


def lines_of(host):
    firsts = host.lengths.cumsum() - host.lengths
    targets = np.add.reduceat(host.labels >= 0, firsts).astype(np.int64)
    return Sequences(np.arange(len(firsts)), 0 * firsts, host.lengths, firsts < 0, targets)


def planned(sequences, layout):
    host = host_batch(sequences)
    return plan_batches(host, lines_of(host), layout, lambda lines: origin_of(lines, str), FILLER)


def shared_loss(packed, batches, layout):
    """Run the micro-batches forward and backward, and return the mean loss of their targets."""
    targets = sum(batch.host.counts()["loss"] for batch in batches)
    total = 0.0
    for batch in batches:
        loss = packed(batch.collated({"loss": targets}, layout, packed.model.device), probe_loss)["loss"] / targets
        loss.backward()
        total += loss.item()
    return total


def tree_tokens(all_ids):
    """The number of distinct prefixes."""
    return len({tuple(ids[: end + 1]) for ids in map(list, all_ids) for end in range(len(ids))})


def prompted_chats(count=12):
    """Chats behind one system prompt, of which each half has a document of its own too."""
    records = []
    for number in range(count):
        question = f"{sentence(16, 100 + number % 2)} {sentence(2 + number % 5, number)}"
        messages = chat(question, sentence(3 + number % 4, 50 + number))["messages"]
        records.append({"messages": [{"role": "system", "content": sentence(30, 99)}, *messages]})
    return records


def varlen_by_formula(query, key, value, query_edges, key_edges, *_, scale, window_size, enable_gqa=False):
    """FlashAttention's result. It aligns each sequence's last query with its last key."""
    (left, right), outputs = window_size, []
    for (start, end), (first, last) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        back = torch.arange(start - end, 0)[:, None] - torch.arange(first - last, 0)
        seen = ((back <= left) | (left < 0)) & ((-back <= right) | (right < 0))
        q, k, v = (x.transpose(0, 1) for x in (query[start:end], key[first:last], value[first:last]))
        outputs.append(F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)
