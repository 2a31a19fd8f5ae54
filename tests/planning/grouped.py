"""Data whose sequences belong together, and where a plan puts them."""

from collections import defaultdict

import numpy as np

from padless.data.encoding.example import Example, Kind
from padless.data.store.shards import Shard, to_rows
from padless.data.store.store import index_of
from padless.planning.selection import Selection
from padless.planning.splitter import SplitSettings
from padless.tasks.causal.data import CausalSplitter


class Chats:
    """A store in memory. A record is a list of sequences of ids, and the last id of each is trained."""

    def __init__(self, records, traces=None, block=10**9):
        self.records = records
        self.block = block
        self.blocks = -(-len(records) // block)
        self.reads = 0
        examples = []
        for record, trace in zip(records, traces or [0] * len(records), strict=True):
            ends = np.cumsum([len(sequence) for sequence in record])
            trained = np.isin(np.arange(ends[-1]), ends - 1)
            ids = np.concatenate(record).astype(np.uint32)
            examples.append(Example(Kind.CHAT, ids, trained, ends, breaks=tuple(ends[:-1].tolist()), trace=trace))
        self.shard = Shard(to_rows(examples, [(0, 0, False)] * len(examples), 2**17))

    def index(self, block):
        first = block * self.block
        return index_of([(self.shard, slice(first, first + self.block))], first)

    def locate(self, example):
        self.reads += 1
        return self.shard, example

    def selection(self):
        return Selection(self, CausalSplitter(SplitSettings(10**6)))

    def ids_of(self, step):
        spans = zip(step.examples, step.starts, step.sizes, strict=True)
        return [self.shard.span(*span)[0].tolist() for span in spans]


def words(random, count):
    return random.integers(500, 9000, count).tolist()


def questions(random, documents, each, *, prompts=1, prompt_length=200, document_length=60):
    """Return shuffled sequences of a system prompt, a document and a question, and the document of each."""
    openings = [words(random, prompt_length) for _ in range(prompts)]
    contexts = [openings[number % prompts] + words(random, document_length) for number in range(documents)]
    owners = random.permutation(np.arange(documents).repeat(each)).tolist()
    # Questions begin with one of a few words, as real ones do.
    return [[*contexts[owner], int(random.integers(3)), *words(random, 9)] for owner in owners], owners


def as_record(*sequences):
    """Return ready ids that make one example of several sequences, whose last ids are trained."""
    return {
        "input_ids": [number for sequence in sequences for number in sequence],
        "labels": [label for sequence in sequences for label in [-100] * (len(sequence) - 1) + sequence[-1:]],
        "seq_lengths": [len(sequence) for sequence in sequences],
    }


def epoch_of(plan, epoch=0):
    return [plan.step(epoch * plan.epoch_steps + number) for number in range(plan.epoch_steps)]


def steps_by_owner(steps, owners=None):
    """Return the numbers of the steps that hold each owner's sequences. A step is a list of examples."""
    found = defaultdict(set)
    for number, examples in enumerate(steps):
        for example in examples:
            found[example if owners is None else owners[example]].add(number)
    return found


def scattered(steps, owners=None):
    """Return the owners whose sequences lie in several steps."""
    return {owner for owner, numbers in steps_by_owner(steps, owners).items() if len(numbers) > 1}


def tree_size(sequences):
    """Return the number of distinct prefixes, by building their tree."""
    nodes = {}
    for sequence in sequences:
        node = 0
        for number in sequence:
            node = nodes.setdefault((node, number), len(nodes) + 1)
    return len(nodes)
