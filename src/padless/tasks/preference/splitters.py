"""The sequences that ORPO and KTO make of preference data. The other losses take the pairs as they are."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Index, StoredSequences
from padless.errors import UserError
from padless.planning.draws import Purpose, order
from padless.planning.host_batch import HostBatch, Readable
from padless.planning.sequences import Sequences, SplitResult, Tally, places_in_runs
from padless.planning.splitter import Splitter
from padless.tasks.preference.pairs import PairSplitter

NLL_LOSS = "nll_loss"


@dataclass(frozen=True)
class OrpoSplitter(PairSplitter):
    """The chosen side's prompt is predicted too. Its targets come first, and the extra "prompt_targets" counts them."""

    extras: tuple[str, ...] = ()

    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        result = super().split(index, chosen, epoch)
        pairs = result.sequences
        prompt_lengths = index.cuts[index.cut_offsets[pairs.examples - index.first]]
        pairs = replace(pairs, targets=pairs.targets + prompt_lengths - 1)
        return replace(result, sequences=pairs, tally=replace(result.tally, targets=int(pairs.targets.sum())))

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        host = super().read(store, sequences)
        firsts = host.lengths.cumsum() - host.lengths
        is_chosen = np.arange(len(firsts)) % 2 == 0
        predicting = np.flatnonzero(host.labels != NO_LABEL)
        prompt_targets = np.where(is_chosen, predicting[np.searchsorted(predicting, firsts)] - firsts, 0)
        added = firsts.repeat(prompt_targets) + places_in_runs(prompt_targets)
        labels = host.labels.copy()
        labels[added] = host.ids[added + 1]
        targets = np.add.reduceat(labels != NO_LABEL, firsts, dtype=np.int64)
        loss_counts = {**host.loss_counts, NLL_LOSS: np.where(is_chosen, targets, 0)}
        return replace(host, labels=labels, extras={"prompt_targets": prompt_targets}, loss_counts=loss_counts)

    def denominators(self, sequences: Sequences) -> None:  # type: ignore[override]
        return None

    def filler(self) -> HostBatch:
        return replace(super().filler(), extras={"prompt_targets": np.zeros(0, np.int64)})


@dataclass(frozen=True)
class KtoSplitter(Splitter):
    """Each answer is a line, with the extra "label". A pair gives a good and a bad one, which stay in one step.

    A line's counterpart is its prompt with its partner's answer, cut to the limit. The partner is the line before it
    in one shuffle of its block, which the seed alone decides.
    """

    def split(self, index: Index, chosen: NDArray[np.bool_], epoch: int) -> SplitResult:
        limit = self.settings.max_length
        stored = StoredSequences.of(index)
        longest = stored.longest()
        is_kept = (chosen & (longest <= limit))[stored.owners]
        dropped = np.flatnonzero(chosen & (longest > limit))
        sides = stored[is_kept]
        examples = sides.owners + index.first
        # A side has two cuts: where its answer begins, and its end.
        answer_starts = index.cuts[0::2][is_kept]
        targets = (index.cut_targets[1::2] - index.cut_targets[0::2])[is_kept]
        prompt_sizes = answer_starts - sides.starts

        shuffled = order(Purpose.PARTNER, self.settings.seed, examples, sides.starts)
        partners = np.empty_like(shuffled)
        partners[shuffled] = np.roll(shuffled, 1)
        columns = {
            "prompt_size": prompt_sizes,
            "answer_shift": np.zeros_like(examples),  # From the example, which a mixture numbers otherwise.
            "answer_start": answer_starts,
            "partner_shift": examples[partners] - examples,
            "partner_start": answer_starts[partners],
            "counterpart_size": np.minimum(prompt_sizes + (sides.lengths - prompt_sizes)[partners], limit),
        }
        lines = Sequences(
            examples, sides.starts, sides.lengths, np.zeros(len(examples), bool), targets, columns=columns
        )
        is_pair = np.bincount(stored.owners)[sides.owners] > 1
        return SplitResult(
            lines,
            replace(Tally.of_whole_examples(index, lines, dropped), examples=int(chosen.sum())),
            cut=dropped[:0],
            dropped=dropped + index.first,
            bound=int(columns["counterpart_size"].max(initial=0)),
            lengths=longest,
            ties=np.where(is_pair, examples + 1, 0),
        )

    def counterparts(self, sequences: Sequences) -> Sequences:
        columns = dict(sequences.columns)
        columns["answer_shift"] = columns["partner_shift"]
        columns["answer_start"] = columns["partner_start"]
        sizes = columns["counterpart_size"]
        return replace(sequences, sizes=sizes, targets=sizes - columns["prompt_size"], columns=columns)

    def read(self, store: Readable, sequences: Sequences) -> HostBatch:
        spans = []
        labels = []
        columns = [sequences.columns[name] for name in ("prompt_size", "answer_shift", "answer_start")]
        lines = np.column_stack([sequences.examples, sequences.starts, sequences.sizes, *columns])
        for example, start, size, prompt_size, shift, answer_start in lines.tolist():
            shard, number = store.locate(example)
            spans.append(shard.span(number, start, prompt_size))
            labels.append(0.0 if start else shard.extra("label", number))  # A second side is the rejected one.
            shard, number = store.locate(example + shift)
            spans.append(shard.span(number, answer_start, size - prompt_size))
        ids, trained = map(np.concatenate, zip(*spans, strict=True))
        return replace(
            HostBatch.shifted(ids.astype(np.int64), trained, sequences.sizes),
            extras={"label": np.array(labels, np.float32)},
            loss_counts={"loss": np.ones_like(sequences.sizes)},
        )

    def denominators(self, sequences: Sequences) -> dict[str, int]:
        return {"loss": len(sequences)}

    def filler(self) -> HostBatch:
        return replace(super().filler(), extras={"label": np.zeros(0, np.float32)})

    def check(self, tally: Tally, place: str, what: str) -> None:
        if tally.sequences == 1:
            raise UserError(f"{place}: the {what} has one answer, and KTO weighs each against others. Give more.")

    @property
    def fits_rows(self) -> bool:
        return False
