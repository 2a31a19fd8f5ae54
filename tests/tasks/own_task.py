"""A task from outside the package: a pairwise loss on two answers, with a column that says which is the better.

{"prompt": "Name a colour.", "first": "red", "second": "dog", "label": 1}

padless.Trainer(model, "pairs.jsonl", task=Pairwise(beta=0.5), out="run").fit()
"""

from dataclasses import dataclass, field

import torch.nn.functional as F

from padless.data.encoding.example import Example
from padless.data.encoding.field_encoder import FieldEncoder
from padless.errors import RecordError
from padless.planning.data_spec import DataSpec
from padless.planning.groups import GroupSplitter
from padless.tasks.task import Task


class PairEncoder(FieldEncoder):
    fields = ("prompt", "first", "second", "label")

    def check(self, record):
        if str(record["label"]) not in ("0", "1"):
            raise RecordError('its "label" is neither 1, for the first answer, nor 0. Fix it')
        return record

    def encode_records(self, records):
        prompts = self.tokenize([record["prompt"] for record in records])
        firsts = self.tokenize([record["first"] for record in records])
        seconds = self.tokenize([record["second"] for record in records])
        end = [self.rules.end]
        return [
            Example.group([(prompt, first + end), (prompt, second + end)], label=float(record["label"]))
            for record, prompt, first, second in zip(records, prompts, firsts, seconds, strict=True)
        ]


@dataclass(frozen=True)
class PairData(DataSpec):
    name = "labelled-pairs"

    def encoder(self, rules, options):
        return PairEncoder(rules, options)

    def splitter(self, settings):
        return GroupSplitter(settings, extras=("label",))


@dataclass(frozen=True)
class Pairwise(Task):
    name = "pairwise"
    metric_names = ("loss", "accuracy")

    data: DataSpec = field(default_factory=PairData)
    beta: float = 1.0

    def loss(self, model, batch):
        logprobs = model.sum_by_sequence(batch, model.run(batch).token_logprobs())
        margins = self.beta * (logprobs[0::2] - logprobs[1::2])
        labels = batch.extras["label"][0::2]
        return {
            "loss": F.binary_cross_entropy_with_logits(margins, labels, reduction="sum"),
            "accuracy": ((margins > 0) == (labels > 0)).sum().float(),
        }
