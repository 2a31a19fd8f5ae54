"""Tiny classifiers, labelled records, and the same training done on transformers' padded batches."""

from pathlib import Path

import torch
import transformers

from tests.encoders import save_tokenizer, tiny_encoder
from tests.runs import PLAIN_SGD
from tests.support import sentence, stock_tokenizer, tiny_config

LR, STEPS = 0.05, 2
# Every step holds all the records, so the plain loop needs to know nothing of the order.
PLAIN = {
    **PLAIN_SGD,
    "step_examples": 99,
    "steps": STEPS,
    "lr": LR,
    "micro_tokens": 24,
    "select": "last",
}
SEQUENCES = transformers.AutoModelForSequenceClassification
TOKENS = transformers.AutoModelForTokenClassification
TEXTS = [sentence(1 + number % 6, 10 + number) for number in range(9)]  # All differ, so no two scores tie.
NAMES = ["bad", "good", "so so"]
TAGS = ["O", "B-loc", "I-loc", "B-per", "I-per"]


def save_classifier(folder, auto, kind, names, problem_type=None):
    """With a head for these labels already, from which training starts."""
    if kind == "llama":
        config = tiny_config(pad_token_id=0, initializer_range=0.2, classifier_dropout=0.0)
        stock_tokenizer(pad_token="<|endoftext|>").save_pretrained(folder)
    else:
        config = tiny_encoder(kind, hidden_dropout_prob=0, attention_probs_dropout_prob=0).config
        save_tokenizer(folder)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    config.problem_type = problem_type
    torch.manual_seed(1)
    auto.from_config(config).save_pretrained(folder)
    return Path(folder)


def plain_training(auto, folder, batch):
    """Return each step's loss on one padded batch, and the trained model."""
    model = auto.from_pretrained(folder, attn_implementation="eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


def assert_same_weights(auto, folder, model):
    torch.testing.assert_close(auto.from_pretrained(folder).state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


def f1(true, predicted):
    """Of two sets."""
    return 2 * len(true & predicted) / (len(true) + len(predicted))


def macro_f1(true, predicted):
    """Of two lists, with a set of classes for each record."""
    records = [
        [{n for n, classes in enumerate(side) if name in classes} for side in (true, predicted)]
        for name in set().union(*true, *predicted)
    ]
    return sum(f1(*sides) for sides in records) / len(records)
