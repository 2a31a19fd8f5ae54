"""Held-out scores of a classifier and a tagger, trained with the same settings by padless and by `Trainer`.

    python -m benchmarks.label_scores banking77 padless --seed 0

Either side's saved model is scored by the stock classes, on padded batches, with no code of padless's.
"""

import argparse
import csv
import gzip
import json
import math
import tempfile
from itertools import groupby

import torch
import transformers

import padless
from benchmarks.data import FOLDER

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LR = 3e-4
WARMUP_SHARE = 0.06  # padless's default,
WEIGHT_DECAY = 0.01  # and this too.


class Banking:
    train, held_out = "banking77.train.csv.gz", "banking77.test.csv.gz"
    options = {"task": "classification", "label_field": "category"}  # noqa: RUF012
    metric = "accuracy"
    batch_size = 32
    auto = transformers.AutoModelForSequenceClassification
    collator = transformers.DataCollatorWithPadding

    def read(self, name):
        with gzip.open(FOLDER / "labelled" / name, "rt", encoding="utf-8", newline="") as lines:
            return [(row["text"], [row["category"]]) for row in csv.DictReader(lines)]

    def encode(self, tokenizer, text, labels):
        return {**tokenizer(text), "labels": labels[0]}

    def score(self, true, predicted):
        return sum(ours == theirs for ours, theirs in zip(true, predicted, strict=True)) / len(true)


class Wnut:
    train, held_out = "wnut17.train.conll.gz", "wnut17.dev.conll.gz"
    options = {"task": "token-classification"}  # noqa: RUF012
    metric = "entity_f1"
    batch_size = 16
    auto = transformers.AutoModelForTokenClassification
    collator = transformers.DataCollatorForTokenClassification

    def read(self, name):
        with gzip.open(FOLDER / "labelled" / name, "rt", encoding="utf-8") as lines:
            runs = groupby(lines, key=lambda line: bool(line.strip()))
            sentences = [[line.rstrip().split("\t") for line in run] for is_filled, run in runs if is_filled]
        return [([word for word, _ in rows], [tag for _, tag in rows]) for rows in sentences]

    def encode(self, tokenizer, words, tags):
        encoded = tokenizer(words, is_split_into_words=True)
        owners = encoded.word_ids()
        labels = [-100 if word is None or owners.index(word) < at else tags[word] for at, word in enumerate(owners)]
        return {**encoded, "labels": labels}

    def score(self, true, predicted):
        wanted, found = spans(true), spans(predicted)
        return 2 * len(wanted & found) / (len(wanted) + len(found))


def spans(sentences):
    """Return the entities of B- and I- tags: the sentence, the first word, the last, and the type of each."""
    found = []
    for number, tags in enumerate(sentences):
        for word, tag in enumerate(tags):
            if tag[0] == "I" and word and tags[word - 1][2:] == tag[2:]:
                found[-1][2] = word
            elif tag != "O":
                found.append([number, word, word, tag[2:]])
    return set(map(tuple, found))


def examples(job, name, tokenizer, ids):
    return [job.encode(tokenizer, text, [ids[label] for label in labels]) for text, labels in job.read(name)]


def by_padless(job, out, seed, epochs):
    """Return the model's folder, and the score that padless itself gave it."""
    train, held_out = (FOLDER / "labelled" / name for name in (job.train, job.held_out))
    options = {"lr": LR, "epochs": epochs, "step_examples": job.batch_size, "seed": seed, "precision": "bf16"}
    only_at_the_end = {"select": "last", "eval_every": 10**6}
    trained = padless.train(MODEL, train, eval_data=held_out, out=out, **job.options, **options, **only_at_the_end)
    return trained.model, trained.evaluations[-1][job.metric]


def by_trainer(job, out, seed, epochs):
    names = sorted({label for _, labels in job.read(job.train) for label in labels})
    ids = {name: number for number, name in enumerate(names)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    data = examples(job, job.train, tokenizer, ids)
    transformers.set_seed(seed)
    model = job.auto.from_pretrained(MODEL, id2label=dict(enumerate(names)), label2id=ids)
    arguments = transformers.TrainingArguments(
        out,
        learning_rate=LR,
        num_train_epochs=epochs,
        per_device_train_batch_size=job.batch_size,
        train_sampling_strategy="group_by_length",
        warmup_steps=round(WARMUP_SHARE * epochs * math.ceil(len(data) / job.batch_size)),
        weight_decay=WEIGHT_DECAY,
        seed=seed,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    trainer = transformers.Trainer(model, arguments, job.collator(tokenizer), data, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(out)
    return out, None


@torch.no_grad()
def stock_score(job, folder):
    model = job.auto.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    data = examples(job, job.held_out, tokenizer, model.config.label2id)
    data.sort(key=lambda example: len(example["input_ids"]))
    true, predicted = [], []
    for batch in torch.utils.data.DataLoader(data, job.batch_size, collate_fn=job.collator(tokenizer)):
        for labels, best in zip(batch["labels"], model(**batch).logits.argmax(-1), strict=True):
            true.append([model.config.id2label[number] for number in labels[labels >= 0].tolist()])
            predicted.append([model.config.id2label[number] for number in best[labels >= 0].tolist()])
    return job.score(true, predicted)


JOBS = {"banking77": Banking(), "wnut17": Wnut()}
SIDES = {"padless": by_padless, "trainer": by_trainer}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--out", help="the folder to keep the run in")
    given = parser.parse_args()
    job = JOBS[given.job]
    with tempfile.TemporaryDirectory() as scratch:
        folder, reported = SIDES[given.side](job, given.out or f"{scratch}/run", given.seed, given.epochs)
        print(json.dumps({**vars(given), job.metric: stock_score(job, folder), "reported by padless": reported}))


if __name__ == "__main__":
    main()
