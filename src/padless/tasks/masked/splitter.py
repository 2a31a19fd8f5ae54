"""Documents to sequences or sentence pairs, each with its own special tokens, and masked anew in every epoch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.config.options import MaskingOptions
from padless.data.encoding.ready import NO_LABEL, unpacked_masks
from padless.data.store.index import Index, Integers
from padless.errors import UserError, warn
from padless.planning.draws import Purpose, draw
from padless.planning.host_batch import HostBatch, Readable
from padless.planning.sequences import Sequences, SplitResult, Tally, places_in_runs, split_examples
from padless.planning.splitter import Splitter
from padless.tasks.masked import masks
from padless.tasks.masked.rules import MaskTokens
from padless.tasks.masked.sentence_pairs import make_pairs

PAIR_LOSS = "next_sentence_loss"
# The columns that it adds to its sequences.
_EPOCH = "epoch"  # For which the masks are drawn.
_SECOND_PART = "second part"  # [sequences, 3] How many examples further on it lies, its start, and its size.


@dataclass(frozen=True)
class MaskedSplitter(Splitter):
    """A sequence is [CLS] A [SEP] or [CLS] A [SEP] B [SEP]. One that starts at 0 came with masks, and keeps them."""

    tokens: MaskTokens
    options: MaskingOptions

    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        max_length = self.settings.max_length
        documents = np.flatnonzero(chosen & index.splittable)
        firsts, seconds = self._parts(index, documents, epoch)
        owners, starts, first_sizes = firsts.T
        second_sizes = seconds[:, 2]
        sizes = 2 + first_sizes + np.where(second_sizes > 0, second_sizes + self.tokens.separators, 0)
        seconds[:, 0] -= owners
        targets = np.minimum(masks.budgets(sizes, self.options), first_sizes + second_sizes)
        drawn = Sequences(owners + index.first, starts, sizes, np.zeros(len(sizes), bool), targets)

        ready = split_examples(index, chosen & ~index.splittable, max_length, bos=False)
        sequences = Sequences.join([drawn, ready.sequences])
        columns = {
            _EPOCH: np.full(len(sequences), epoch),
            _SECOND_PART: np.concatenate([seconds, np.zeros((len(ready.sequences), 3), np.int64)]),
        }
        tokens_stored = int(index.lengths[documents].sum())
        tally = ready.tally + Tally(
            examples=len(documents),
            sequences=len(drawn),
            targets=int(targets.sum()),
            tokens_stored=tokens_stored,
            tokens_added=int(sizes.sum()) - tokens_stored,
            tokens_planned=int(sizes.sum()),
            documents_split=int((np.bincount(owners) > 1).sum()),
            pairs=len(drawn) if self.options.next_sentence else 0,
            pairs_exchanged=int(np.count_nonzero(seconds[:, 0])),
        )
        bound = 0
        if self.options.next_sentence:  # An exchange may give a pair a longer second part than in this epoch.
            bound = min(max_length, 2 * int(sizes.max(initial=0)))
        return replace(ready, sequences=replace(sequences, columns=columns), tally=tally, bound=bound)

    def _parts(self, index: Index, documents: Integers, epoch: int) -> tuple[Integers, Integers]:
        """Return the first parts and the second, as `make_pairs` does. Without pairs, each second part is empty."""
        max_length = self.settings.max_length
        if self.options.next_sentence:
            room = max_length - 2 - self.tokens.separators
            if room < 2:
                raise UserError(f"--max-length is {max_length}, which leaves no room for two sentences. Raise it.")
            return make_pairs(index, documents, room, self.settings.seed, epoch)
        room = max_length - 2
        counts = -(-(index.lengths[documents] - 2) // room)
        owners = documents.repeat(counts)
        starts = 1 + room * places_in_runs(counts)
        sizes = np.minimum(room, index.lengths[owners] - 1 - starts)
        zeros = np.zeros_like(owners)
        return np.column_stack([owners, starts, sizes]), np.column_stack([owners, zeros, zeros])

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        sizes = sequences.sizes
        total = int(sizes.sum())
        ids = np.full(total, self.settings.end_id)
        labels = np.full(total, NO_LABEL)
        token_type_ids = np.zeros(total, np.int64)
        pair_labels = np.full(len(sequences), NO_LABEL)
        maskable = np.zeros(total, bool)
        joined = np.zeros(total, bool)
        examples, offsets = np.zeros((2, total), np.int64)  # Where each token comes from.

        def copy_span(at: int, example: int, start: int, size: int) -> None:
            shard, number = store.locate(example)
            span = slice(at, at + size)
            ids[span], maskable[span] = shard.span(number, start, size)
            examples[span] = example
            offsets[span] = start - at
            if self.options.whole_word:
                joined[span] = shard.joined(number, start, size)

        ends = sizes.cumsum()
        table = np.column_stack(
            [ends - sizes, ends, sequences.examples, sequences.starts, sequences.columns[_SECOND_PART]]
        )
        for sequence, (first, end, example, start, distance, second_start, second_size) in enumerate(table.tolist()):
            if not start:
                shard, number = store.locate(example)
                ids[first:end], is_masked = shard.span(number, 0, end - first)
                pair_label, is_second_part, hidden_ids = unpacked_masks(shard.ready(number), end - first)
                pair_labels[sequence] = pair_label
                token_type_ids[first:end] = is_second_part
                labels[first:end][is_masked] = hidden_ids
                continue
            middle = end - second_size - self.tokens.separators if second_size else end
            ids[first] = self.settings.start_id
            token_type_ids[middle:end] = 1
            copy_span(first + 1, example, start, middle - first - 2)
            if second_size:
                copy_span(end - 1 - second_size, example + distance, second_start, second_size)
                pair_labels[sequence] = distance != 0

        epochs = sequences.columns[_EPOCH].repeat(sizes)
        draws = draw(Purpose.MASK, self.settings.seed, epochs, examples, offsets + np.arange(total))
        chosen = masks.choose(sizes, maskable, joined, draws, self.options)
        labels[chosen] = ids[chosen]
        ids[chosen] = masks.replacements(ids[chosen], draws[chosen], self.tokens)
        if not self.options.next_sentence:
            return HostBatch(sizes, ids, labels, token_type_ids)
        loss_counts = {PAIR_LOSS: (pair_labels != NO_LABEL).astype(np.int64)}
        return HostBatch(sizes, ids, labels, token_type_ids, pair_labels, loss_counts=loss_counts)

    def denominators(self, sequences: Sequences) -> None:
        return None  # Whole words, and unknown tokens, may leave some of a budget of targets unspent.

    def check(self, tally: Tally, place: str, what: str) -> None:
        if tally.examples == 1 and tally.pairs:
            raise UserError(
                f"{place}: the {what} is a single document, and --next-sentence draws half of its pairs from two. "
                "Give more: in plain text, a blank line ends a document."
            )
        if tally.pairs > 50 and tally.pairs_exchanged < 0.3 * tally.pairs:
            warn(
                f"{place}: only {tally.pairs_exchanged:,} of the {what}'s {tally.pairs:,} pairs are from two "
                "documents, where half should be. Give more documents."
            )

    def state_identity(self) -> dict[str, Any]:
        options = self.options
        stored = [options.rate, options.max_predictions, options.whole_word, options.next_sentence, self.settings.seed]
        return {"masking": stored}

    @property
    def fits_rows(self) -> bool:
        return not self.options.next_sentence
