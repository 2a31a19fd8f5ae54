"""One step of plain SGD through padless, beside the stock model's gradient on one example at a time."""

import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

import padless
from benchmarks.architecture_table.tiny import FIRST_SPARE_ID, MASK_ID, tiny_config, tiny_model
from padless.batching.step import Step
from padless.errors import cause
from padless.models.patches.flat_seq2seq import has_flat_layers
from padless.models.probing.probe import ProbeResult
from padless.models.weights import has_dropout

TOLERANCE = 1e-4
SHARED = "packed, with shared prefixes"
PACKED = "packed"
PADDED = "padded"
REFUSED = "refused"
WRONG = "wrong"
CRASHED = "traceback"
NOT_BUILT = "not built"

_UNCOMPARED = "its training draws at random, so only the probe has compared it"
_PLAN = {"max_length": 120, "step_tokens": 999}
_SGD = {"optimizer": "momentum", "lr": 1.0, "schedule": "constant", "warmup_steps": 0}
_SGD |= {"clip_norm": 0, "weight_decay": 0, "steps": 1, "precision": "fp32", "device": "cpu"}


@dataclass(frozen=True)
class Family:
    title: str
    task: str
    auto_class: type
    model_types: tuple[str, ...]


_SEEING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_CAUSAL = [name for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in _SEEING]
_PAIRED = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_MASKED = [name for name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES if name not in _PAIRED]
FAMILIES = {
    "causal": Family("Causal", "causal", transformers.AutoModelForCausalLM, tuple(_CAUSAL)),
    "masked": Family("Masked", "masked", transformers.AutoModelForMaskedLM, tuple(_MASKED)),
    "encoder-decoder": Family("Encoder-decoder", "translation", transformers.AutoModelForSeq2SeqLM, tuple(_PAIRED)),
    "multimodal": Family("Multimodal", "causal", transformers.AutoModelForImageTextToText, tuple(_SEEING)),
}


@dataclass(frozen=True)
class Outcome:
    result: str
    reason: str = ""
    error: float | None = None  # Of the update of all weights as one vector, relative.


def prepare_data(folder: Path) -> None:
    """Write a tokenizer, and a store for each task. The examples have 5 to 70 tokens, and three begin alike."""
    special = {"cls_token": "w6", "sep_token": "w7", "eos_token": "w7", "pad_token": "w8", "mask_token": f"w{MASK_ID}"}
    vocabulary = {f"w{number}": number for number in range(FIRST_SPARE_ID)}
    draws = random.Random(0)
    words = list(vocabulary)[MASK_ID + 1 :]
    prefix = draws.choices(words, k=27)
    texts = [prefix + draws.choices(words, k=length) for length in (41, 36, 3)]
    texts += [draws.choices(words, k=length) for length in (52, 18, 17, 4)]
    documents = [{"text": " ".join(text)} for text in texts]
    pairs = [{"source": " ".join(text), "target": " ".join(text[::-2])} for text in texts]
    for task, frame, records in (
        ("causal", "$A", documents),
        ("masked", "w6 $A w7", documents),
        ("translation", "$A w7", pairs),
    ):
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w5"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=[("w6", 6), ("w7", 7)])
        backend.add_special_tokens([tokenizers.AddedToken(f"w{n}", single_word=True) for n in range(MASK_ID + 1)])
        tokenizer = folder / f"{task}-tokenizer"
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(tokenizer)
        padless.prepare(records, tokenizer=tokenizer, out=folder / task, task=task)


def check(family: Family, model_type: str, data: Path, **options: object) -> Outcome:
    """Return what padless makes of this architecture. `data` is the folder that `prepare_data` wrote."""
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder, "model")
        try:
            config = tiny_config(model_type, as_decoder=family.task == "causal")
            tiny_model(family.auto_class, config).save_pretrained(start)
            stock = family.auto_class.from_pretrained(start, attn_implementation="eager")
            if stock.config.is_encoder_decoder != (family.task == "translation"):
                return Outcome(NOT_BUILT, "its encoder reads no text")
            step = padless.Loader(data / family.task, **_PLAN).step(0)
            is_random = _draws_in_training(stock, step)
            stock_loss(stock, step).backward()
        except Exception as error:  # A model may fail in any way.
            return Outcome(NOT_BUILT, _described(error))

        probes = _Probes()
        options = _PLAN | _SGD | {"task": family.task, "tokenizer": data / f"{family.task}-tokenizer"} | options
        options |= {"dropout": 0} if has_dropout(config) else {}
        try:
            trained = padless.train(start, data / family.task, out=Path(folder, "run"), callbacks=[probes], **options)
        except padless.UserError as error:
            return Outcome(REFUSED, str(error).replace(f"{start}: ", "").replace(str(start), "it"))
        except Exception as error:
            return Outcome(CRASHED, _described(error))
        outcome = _outcome_of(probes.result)
        if is_random:
            return replace(outcome, reason="; ".join(filter(None, [outcome.reason, _UNCOMPARED])))
        return _compared(stock, family.auto_class.from_pretrained(trained.model), outcome)


class _Probes(padless.Callback):
    def on_train_begin(self, trainer: padless.Trainer) -> None:
        self.result = trainer.run.model.probe


@torch.no_grad()
def _draws_in_training(model: transformers.PreTrainedModel, step: Step) -> bool:
    """Return whether two passes differ, though there is no dropout. The model is left in training mode."""
    ids = next(iter(step)).input_ids[None, :8]
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    first, second = (model.train()(input_ids=ids, use_cache=False, **inputs).logits for _ in range(2))
    for buffer, value in buffers.items():
        buffer.copy_(value)
    return not torch.equal(first, second)


def stock_loss(model: transformers.PreTrainedModel, step: Step) -> torch.Tensor:
    """Return the mean over the step's targets, with each sequence alone."""
    total = torch.zeros(())
    for batch in step:
        lengths = batch.lengths.tolist()
        labels = batch.labels.split(lengths)
        encoded = batch.source or batch
        for ids, own_labels in zip(encoded.input_ids.split(encoded.lengths.tolist()), labels, strict=True):
            shifts = {"labels": own_labels[None]} if batch.source else {}
            logits = model(input_ids=ids[None], use_cache=False, **shifts).logits[0]
            total = total + F.cross_entropy(logits, own_labels, reduction="sum")
    if not total.isfinite():
        raise ValueError("its loss is not finite")
    return total / step.targets


def _outcome_of(probe: ProbeResult) -> Outcome:
    if probe.path == "padded":
        return Outcome(PADDED, probe.reason)
    return Outcome(SHARED if probe.shares_prefixes else PACKED, probe.sharing_failure or "")


def _compared(stock: transformers.PreTrainedModel, trained: transformers.PreTrainedModel, outcome: Outcome) -> Outcome:
    """Return the outcome with the update's error, unless that makes it wrong. `stock` holds its gradient."""
    if has_flat_layers(stock):  # Marian's decoder starts from this row, which is held still, as its sinusoids are.
        stock.get_input_embeddings().weight.grad[stock.config.pad_token_id] = 0
    squared_error = 0.0
    squared_norm = 0.0
    for (name, before), after in zip(stock.named_parameters(), trained.parameters(), strict=True):
        is_sinusoid = has_flat_layers(stock) and "embed_positions" in name
        if before.grad is None or is_sinusoid:
            if not torch.equal(before, after):
                return Outcome(WRONG, f"{name} has changed, and text gives it no gradient")
            continue
        squared_error += float((after.double() - before.double() + before.grad).detach().square().sum())
        squared_norm += float(before.grad.double().square().sum())
    error = (squared_error / squared_norm) ** 0.5
    return replace(outcome, error=error) if error <= TOLERANCE else Outcome(WRONG, f"it was {outcome.result}", error)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {cause(error)}"
