"""A task from outside the package: a pairwise loss on two answers, with a column that says which is the better.

{"prompt": "Name a colour.", "first": "red", "second": "dog", "label": 1}

padless.Trainer(model, "pairs.jsonl", task=Pairwise(beta=0.5), out="run").fit()
"""

from dataclasses import dataclass

import torch.nn.functional as F

import padless


class Pairs(padless.GroupData):
    name = "labelled-pairs"
    fields = ("prompt", "first", "second")
    extras = ("label",)

    def sequences(self, record):
        if record["first"] == record["second"]:
            raise padless.RecordError("its two answers are equal. Change one")
        return [{"prompt": record["prompt"], "completion": record[side]} for side in ("first", "second")]


PAIRS = Pairs()


@dataclass(frozen=True)
class Pairwise(padless.Task):
    name = "pairwise"
    metric_names = ("loss", "accuracy")

    data: padless.GroupData = PAIRS
    beta: float = 1.0

    def loss(self, model, batch):
        logprobs = model.sum_by_sequence(batch, model.run(batch).token_logprobs())
        margins = self.beta * (logprobs[0::2] - logprobs[1::2])
        labels = batch.extras["label"][0::2]
        return {
            "loss": F.binary_cross_entropy_with_logits(margins, labels, reduction="sum"),
            "accuracy": ((margins > 0) == (labels > 0)).sum().float(),
        }
