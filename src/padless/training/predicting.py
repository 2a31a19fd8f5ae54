"""Records to a classifier's predictions: one for each, in order. Nothing is stored, so the data may be of any size."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padless.batching.collate import Origin
from padless.batching.micro_batch import MicroBatch
from padless.batching.planned_batch import PlannedBatch, plan_batches
from padless.config.options import ReadOptions
from padless.data.encoding.shapes import Dropped
from padless.data.readers.record import malformed
from padless.errors import RecordError, UserError, warn
from padless.files.inputs import Input
from padless.models.packed import PackedModel, Sums
from padless.planning.host_batch import HostBatch
from padless.planning.sequences import Sequences
from padless.tasks.task import Predictor, Query
from padless.training.inference import inferring
from padless.training.model_setup import ReadyModel

# So much is read at once, so that like lengths and common prefixes meet in a micro-batch.
TOKENS_AT_ONCE = 2**16
RECORDS_AT_ONCE = 2**12

Prediction = dict[str, Any]


def predictions(
    model: ReadyModel, predictor: Predictor, inputs: Sequence[Input], options: ReadOptions
) -> Iterator[Prediction]:
    """Yield one for each record. One that has no result says why, as "dropped" or "error"."""
    no_rows = np.zeros((0, model.hf_model.config.num_labels), np.float32)
    missing = 0
    for queries in _chunks(_queries(predictor, inputs, options)):
        logits = iter(_logits(model, [query.sequences for query in queries]))
        for query in queries:
            prediction = query.prediction(np.concatenate([no_rows, *islice(logits, len(query.sequences.lengths))]))
            if "dropped" in prediction or "error" in prediction:
                missing += 1
            yield prediction
    if missing:
        warn(f'no prediction was made for {missing:,} of the records. Their lines say why, as "dropped" or "error".')


def _queries(predictor: Predictor, inputs: Sequence[Input], options: ReadOptions) -> Iterator[Query]:
    reader = predictor.reader()
    for file in inputs:
        for record in reader.records(file):
            try:
                query = predictor.encode(record)
            except RecordError as error:
                if options.on_error == "stop":
                    raise malformed(file.name, {**record.where(), "detail": error}) from None
                query = _without_result(predictor, error=f"{file.name}:{record.line}: {error}")
            yield _without_result(predictor, dropped=query.reason) if isinstance(query, Dropped) else query
    for note, count in (+reader.notes).items():
        warn(f"{note}: {count:,}")


def _without_result(predictor: Predictor, **reason: str) -> Query:
    return Query(HostBatch.filler()[:0], lambda _logits: {predictor.result_key: None, **reason})


def _chunks(queries: Iterator[Query]) -> Iterator[list[Query]]:
    """Yield the queries to run together. Those before an error come out before it is raised."""
    chunk: list[Query] = []
    tokens = 0
    try:
        for query in queries:
            chunk.append(query)
            tokens += len(query.sequences.ids)
            if tokens >= TOKENS_AT_ONCE or len(chunk) == RECORDS_AT_ONCE:
                yield chunk
                chunk = []
                tokens = 0
    except UserError:
        yield chunk
        raise
    yield chunk


def _logits(model: ReadyModel, parts: list[HostBatch]) -> list[NDArray[np.float32]]:
    """Return each sequence's logits, [rows, labels]: one row, or one for each of its tokens that has a label."""
    parts = [part for part in parts if len(part.lengths)]
    if not parts:
        return []
    host = HostBatch.join(parts)
    numbers = np.arange(len(host.lengths))
    zeros = np.zeros_like(numbers)
    lines = Sequences(examples=numbers, starts=zeros, sizes=host.lengths, prefixed=zeros > 0, targets=zeros)
    filler = PlannedBatch(HostBatch.filler(), _origin(Sequences.none()))
    results: list[tuple[torch.Tensor, torch.Tensor]] = []
    with inferring(model):
        for planned in plan_batches(host, lines, model.layout, _origin, filler):
            model.parallel.module(planned.collated({}, model.layout, model.device), partial(_classify, results))
    owners, logits = (torch.cat(column).cpu().numpy() for column in zip(*results, strict=True))
    order = np.argsort(owners, kind="stable")
    return np.split(logits[order], np.searchsorted(owners[order], numbers[1:]))


def _origin(lines: Sequences) -> Origin:
    return Origin(lines.examples, offsets=lines.starts, label_ids=np.zeros_like(lines.examples))


def _classify(results: list[tuple[torch.Tensor, torch.Tensor]], model: PackedModel, batch: MicroBatch) -> Sums:
    """Append the micro-batch's logits, after the number of the sequence that each row belongs to."""
    logits = model.classify(batch)
    owners = batch.example_ids[batch.target_sequences] if model.kind.classifies_tokens else batch.example_ids
    results.append((owners, logits))
    return {"loss": logits.new_zeros(())}
