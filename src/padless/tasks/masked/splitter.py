"""Masked training: documents to sequences or pairs, each with its own special tokens, masked anew in every epoch."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from padless.config.options import MaskingOptions
from padless.data.encoding.ready import NO_LABEL, unpacked_masks
from padless.data.encoding.tokenizer import MaskTokens
from padless.data.store.index import Index, Integers
from padless.errors import UserError
from padless.planning.draws import Purpose, draw
from padless.planning.host_batch import HostBatch, Readable
from padless.planning.sequences import Sequences, SplitResult, Tally, places_in_runs, split_examples
from padless.tasks.masked import masks
from padless.tasks.masked.sentence_pairs import make_pairs


@dataclass(frozen=True)
class Masked:
    """A sequence is [CLS] A [SEP] or [CLS] A [SEP] B [SEP]. One that starts at 0 came with its masks, and keeps them."""

    unit: ClassVar[str] = "tokens"
    max_length: int
    start_id: int
    end_id: int
    tokens: MaskTokens
    options: MaskingOptions
    seed: int

    def make(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        documents = np.flatnonzero(chosen & index.splittable)
        if self.options.next_sentence:
            if (room := self.max_length - 2 - self.tokens.separators) < 2:
                raise UserError(f"--max-length is {self.max_length}, which leaves no room for two sentences. Raise it.")
            firsts, seconds = make_pairs(index, documents, room, self.seed, epoch)
        else:
            firsts = self._split(index, documents)
            seconds = firsts * np.array([1, 0, 0])
        owners, starts, sizes = firsts.T
        sizes = 2 + sizes + np.where(seconds[:, 2] > 0, seconds[:, 2] + self.tokens.separators, 0)
        seconds[:, 0] -= owners
        targets = np.minimum(masks.budgets(sizes, self.options), firsts[:, 2] + seconds[:, 2])
        ours = Sequences(owners + index.first, starts, sizes, sizes < 0, targets, seconds=seconds)

        ready = split_examples(index, chosen & ~index.splittable, self.max_length, bos=False)
        sequences = Sequences.join(
            [ours, replace(ready.sequences, seconds=np.zeros((len(ready.sequences), 3), np.int64))]
        )
        stored = int(index.lengths[documents].sum())
        tally = ready.tally + Tally(
            examples=len(documents),
            sequences=len(ours),
            targets=int(targets.sum()),
            tokens_stored=stored,
            tokens_added=int(sizes.sum()) - stored,
            tokens_planned=int(sizes.sum()),
            documents_split=int((np.bincount(owners) > 1).sum()),
            pairs=len(ours) * self.options.next_sentence,
            pairs_exchanged=int(np.count_nonzero(seconds[:, 0])),
        )
        # An exchange may give a pair a longer second part than in this epoch.
        longest = min(self.max_length, 2 * int(sizes.max(initial=0))) * self.options.next_sentence
        return replace(
            ready, sequences=replace(sequences, epochs=np.full(len(sequences), epoch)), tally=tally, bound=longest
        )

    def _split(self, index: Index, documents: Integers) -> Integers:
        room = self.max_length - 2
        counts = -(-(index.lengths[documents] - 2) // room)
        owners, starts = documents.repeat(counts), 1 + room * places_in_runs(counts)
        return np.column_stack([owners, starts, np.minimum(room, index.lengths[owners] - 1 - starts)])

    def counts(self, sequences: Sequences) -> dict[str, int] | None:
        return None  # Whole words, and unknown tokens, may leave a budget unspent.

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        sizes, total = sequences.sizes, int(sequences.sizes.sum())
        ids, labels, types = np.full(total, self.end_id), np.full(total, NO_LABEL), np.zeros(total, np.int64)
        maskable, joined, pairs = np.zeros(total, bool), np.zeros(total, bool), np.full(len(sequences), NO_LABEL)
        examples, offsets = np.zeros((2, total), np.int64)  # Whence each token comes.

        def put(at: int, example: int, start: int, size: int) -> None:
            (shard, number), span = store.locate(example), slice(at, at + size)
            ids[span], maskable[span] = shard.span(number, start, size)
            examples[span], offsets[span] = example, start - at
            if self.options.whole_word:
                joined[span] = shard.joined(number, start, size)

        assert sequences.seconds is not None and sequences.epochs is not None
        columns = (sizes.cumsum() - sizes, sizes.cumsum(), sequences.examples, sequences.starts, *sequences.seconds.T)
        for sequence, row in enumerate(np.column_stack(columns).tolist()):
            first, end, example, start, distance, second_start, second_size = row
            if start:
                middle = end - (second_size and second_size + self.tokens.separators)
                ids[first], types[middle:end] = self.start_id, 1
                put(first + 1, example, start, middle - first - 2)
                if second_size:
                    put(end - 1 - second_size, example + distance, second_start, second_size)
                    pairs[sequence] = distance != 0
            else:
                shard, number = store.locate(example)
                ids[first:end], is_masked = shard.span(number, 0, end - first)
                pairs[sequence], types[first:end], labels[first:end][is_masked] = unpacked_masks(
                    shard.ready(number), end - first
                )

        draws = draw(Purpose.MASK, self.seed, sequences.epochs.repeat(sizes), examples, offsets + np.arange(total))
        chosen = masks.choose(sizes, maskable, joined, draws, self.options)
        labels[chosen], ids[chosen] = ids[chosen], masks.replacements(ids[chosen], draws[chosen], self.tokens)
        return HostBatch(sizes, ids, labels, types, pairs if self.options.next_sentence else None)
