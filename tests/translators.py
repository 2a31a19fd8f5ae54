"""Tiny encoder-decoders, and translation trained the plain way to compare with."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import padless
from padless.files import hub
from padless.tasks.translation import vocabularies

ENGLISH = ["red", "green", "blue", "cat", "dog", "runs", "sleeps", "under", "table"]
GERMAN = ["rot", "grün", "blau", "Katze", "Hund", "läuft", "schläft", "unter", "Ti@@ sch"]
TOKENS = ["</s>", "<unk>", *ENGLISH, *" ".join(GERMAN).split()]
PAD = len(TOKENS)
_SIZES = {"d_model": 16, "vocab_size": PAD + 1, "max_position_embeddings": 64, "init_std": 0.2, "scale_embedding": True}
_SIZES |= {"pad_token_id": PAD, "decoder_start_token_id": PAD, "eos_token_id": 0, "forced_eos_token_id": None}
for _side in ("encoder", "decoder"):
    _SIZES |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24, f"{_side}_layerdrop": 0.0}
FLAT = ("marian", "pegasus")  # These run through padless's own layers.
PACKED = (*FLAT, "bart", "mbart", "m2m_100", "t5")
PADDED = ("mvp",)
TINY = ("--model-config", "d_model=32", "num_hidden_layers=1", "num_attention_heads=2", "intermediate_size=64")


def tiny_translator(kind="marian", **changes):
    torch.manual_seed(0)
    sizes = _SIZES
    if kind == "t5":
        sizes = {name: value for name, value in _SIZES.items() if "token" in name or name in ("d_model", "vocab_size")}
        sizes |= {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | changes))
    if kind in ("marian", "bart", "mvp"):
        model.final_logits_bias.normal_()
    return model.eval()


def save_translator(folder, kind="marian", **changes):
    tiny_translator(kind, **changes).save_pretrained(folder)
    hub.write_files(Path(folder), vocabularies.of_words(TOKENS))
    return Path(folder)


def load_translator(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager")


def sentences(lengths, seed=0):
    """Word for word."""
    draws = random.Random(seed)
    chosen = [draws.choices(range(len(ENGLISH)), k=length) for length in lengths]
    return [[" ".join(words[n] for n in line) for line in chosen] for words in (ENGLISH, GERMAN)]


def files(sides, name="a", flag="--"):
    """The flags that name them."""
    for suffix, lines in zip(("en", "de"), sides, strict=True):
        Path(f"{name}.{suffix}").write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return f"{flag}source", f"{name}.en", f"{flag}target", f"{name}.de"


def pair_store(sides, tokenizer, out="store"):
    records = [{"source": source, "target": target} for source, target in zip(*sides, strict=True)]
    return padless.prepare(records, tokenizer=tokenizer, out=out, task="translation")


def plain_loss(model, sides, tokenizer, smoothing=0.0):
    """Each pair alone, through the stock tokenizer and model."""
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(tokenizer), []
    for source, target in zip(*sides, strict=True):
        inputs = tokenizer(source, text_target=target, return_tensors="pt")
        logits = model(**inputs).logits[0]
        losses.append(F.cross_entropy(logits, inputs.labels[0], reduction="none", label_smoothing=smoothing))
    return torch.cat(losses).mean()


def hold_still(model):
    """What translation leaves alone in a model that runs flat."""
    if model.config.model_type in FLAT:
        model.lm_head.weight.grad[model.config.pad_token_id] = 0
        for stack in (model.get_encoder(), model.get_decoder()):
            stack.embed_positions.weight.grad = None
