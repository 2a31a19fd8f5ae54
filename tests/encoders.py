"""Tiny encoders, and masked training done the plain way to compare with."""

import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

import padless
from padless.models.presets.nezha import modeling_nezha
from padless.models.source import PRESETS
from tests.support import WORDS, jsonl

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS, SEP, MASK = 2, 3, 4
TOKENS = [*SPECIAL, *WORDS, ".", "##s", "##ing", "##ly", *"我们喜欢学习中文。"]
_SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
_SIZES |= {"max_position_embeddings": 64, "initializer_range": 0.2}
_INNER = {"intermediate_size": 48}
PACKED = {
    "bert": _INNER,
    "nezha": _INNER | {"max_relative_position": 3},
    "distilbert": {"hidden_dim": 48},
    "electra": _INNER | {"embedding_size": 16},
    "modernbert": _INNER
    | {"local_attention": 6, "global_attn_every_n_layers": 2}
    | dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), CLS),
    "roberta": _INNER | {"type_vocab_size": 1},
    "xlm-roberta": _INNER,
    "camembert": _INNER,
    "deberta-v2": _INNER | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "conv_kernel_size": 3},
}
PADDED = {"longformer": _INNER | {"attention_window": 8}}


def tiny_encoder(kind="bert", **changes):
    """BERT and NEZHA come with their next-sentence head."""
    torch.manual_seed(0)
    settings = _SIZES | (PACKED | PADDED)[kind] | changes
    if kind == "nezha":
        auto_map = json.loads((PRESETS["nezha"] / "config.json").read_text())["auto_map"]
        return modeling_nezha.NezhaForPreTraining(modeling_nezha.NezhaConfig(auto_map=auto_map, **settings)).eval()
    auto = transformers.AutoModelForPreTraining if kind == "bert" else transformers.AutoModelForMaskedLM
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def save_tokenizer(folder):
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return Path(folder)


def save_encoder(folder, kind="bert", **changes):
    tiny_encoder(kind, **changes).save_pretrained(folder)
    if kind == "nezha":
        shutil.copy(modeling_nezha.__file__, folder)
    return save_tokenizer(folder)


def load_encoder(folder):
    kind = json.loads(Path(folder, "config.json").read_text())["model_type"]
    known = {"bert": transformers.BertForPreTraining, "nezha_learned": modeling_nezha.NezhaForPreTraining}
    return known.get(kind, transformers.AutoModelForMaskedLM).from_pretrained(folder, attn_implementation="eager")


def saved(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def articles(sentences):
    """Documents of so many sentences, some of whose words are several tokens."""
    draws = random.Random(0)

    def sentence():
        words = (draws.choice(WORDS) + draws.choice(["", "", "s", "ingly"]) for _ in range(draws.randint(1, 4)))
        return " ".join(words) + "."

    return [{"text": "\n".join(sentence() for _ in range(count))} for count in sentences]


def masked_store(records, out="store", **options):
    tokenizer = save_tokenizer(".wordpiece")
    return padless.prepare(jsonl(f"{out}.jsonl", records), tokenizer=tokenizer, out=out, task="masked", **options)


def sequences_of(step):
    """Each as its ids, labels, token types and the pair's label or None."""
    for batch in step:
        edges, pairs = batch.cu_seqlens.tolist(), dict(zip(batch.pair_places.tolist(), batch.pair_labels, strict=True))
        for start, stop in pairwise(edges[: len(batch.example_ids) + 1]):
            yield (*(x[start:stop] for x in (batch.input_ids, batch.labels, batch.token_type_ids)), pairs.get(start))


def plain_losses(model, sequences):
    """Each sequence alone through the stock model: the mean over all targets, and that over all pairs."""
    tokens, pairs = [], []
    for ids, labels, types, pair in sequences:
        typed = {"token_type_ids": types[None]} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
        output = model(input_ids=ids[None], **typed)
        tokens.append(F.cross_entropy(output[0][0], labels, reduction="none")[labels != -100])
        if pair is not None:
            pairs.append(F.cross_entropy(output.seq_relationship_logits, pair[None]))
    return torch.cat(tokens).mean(), torch.stack(pairs).mean() if pairs else 0
