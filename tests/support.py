"""Tiny models and tokenizers, and training done the plain way to compare with."""

import itertools
import json
import random
import tempfile
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers

from padless.config import commands, options
from padless.data.encoding.encoder import Encoder
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing import prepare as preparing
from padless.data.store.store import Store
from padless.tasks.registry import find_data_spec
from padless.training.callbacks import Callback
from padless.training.job import Job
from padless.training.trainer import Trainer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATML_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
WORDS = ["red", "green", "blue", "cat", "dog", "runs", "sleeps", "under", "the", "table", "ping", "pong", "Colour"]
VOCABULARY = 384

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_LOCAL_AND_GLOBAL = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2}
# What each architecture needs beside the sizes. Caps are low and scales far from 1, so that ignoring one shows.
PACKED = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS},
    "mistral": {"sliding_window": 4},
    "gemma3_text": _LOCAL_AND_GLOBAL,
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "phi3": {},
    "olmo2": {},
    "smollm3": {},
    "granite": {"logits_scaling": 0.25, "attention_multiplier": 2.0},
    "cohere": {"logit_scale": 4.0},
    "gpt2": {"num_key_value_heads": None, "head_dim": None, "intermediate_size": None},
    "gpt_neox": {"head_dim": None},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "phi": {},
    "gemma2": {"attn_logit_softcapping": 0.005, "final_logit_softcapping": 0.5, **_LOCAL_AND_GLOBAL},
    "gpt_oss": {"num_local_experts": 4, **_EXPERTS, **_LOCAL_AND_GLOBAL},
}
# Packed, but with attention of their own, so that they share no prefixes.
OWN_ATTENTION = {
    "bloom": {},
    "falcon": {"head_dim": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 32, "num_layers": 2},
}
PADDED = {
    "rwkv": {"rescale_every": 0, "use_cache": False, "head_dim": None, "num_key_value_heads": None},
}
# One for each kernel: a convolution alone, the delta rule, and Mamba's two scans. Large weights make states matter.
_LARGE = {"initializer_range": 0.2}
MIXERS = {
    "lfm2": {"layer_types": ["conv", "full_attention"], **_LARGE},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **_LARGE,
    },
    "mamba": {"state_size": 4, "intermediate_size": None, **_LARGE},
    "mamba2": {"state_size": 4, "num_heads": 8, "n_groups": 2, "chunk_size": 8, **_LARGE},
}


def tiny_config(kind="llama", **changes):
    settings = _SIZES | (PACKED | OWN_ATTENTION | PADDED | MIXERS).get(kind, {}) | changes
    given = {name: value for name, value in settings.items() if value is not None or name.endswith("token_id")}
    return transformers.AutoConfig.for_model(kind, **given)


def tiny_model(kind="llama", **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(kind, **changes)).eval()


def sentence(length, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=length))


@cache
def _bpe():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([sentence(400), *WORDS * 3], vocab_size=330, special_tokens=[CHATML_TOKENS[0]])
    return trained.to_str()


def stock_tokenizer(special=CHATML_TOKENS, added=(), template=CHATML, adds=None, **named):
    """`adds` is what the tokenizer puts around a text, such as "<s> $A"."""
    backend = tokenizers.Tokenizer.from_str(_bpe())
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(added))
    if adds:
        ids = [(token, backend.token_to_id(token)) for token in adds.split() if token != "$A"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=ids)
    named = {"eos_token": special[-1]} | named
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def save_model(folder, kind="llama", tokenizer=None, **changes):
    tiny_model(kind, **changes).save_pretrained(folder)
    (tokenizer or stock_tokenizer()).save_pretrained(folder)
    return Path(folder)


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]}


def documents(lengths):
    return [{"text": sentence(length, seed)} for seed, length in enumerate(lengths)]


def jsonl(file, records):
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(file)


def read_jsonl(file):
    return [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]


def encode(stock, record, **settings):
    """The example, and the encoder that made it."""
    data = options.DataOptions(paths=("test",), **settings)
    encoder = Encoder(Tokenizer("test", stock, {}).rules(data.document_end), data)
    return encoder.encode([encoder.draft_of(encoder.shapes.recognise(record))])[0], encoder


def stored(*paths, stock=None, given=(), **settings):
    """A new store of the files, made without loading a tokenizer from disk."""
    tokenizer = Tokenizer("test", stock, {}) if stock else _usual_tokenizer()
    data = options.DataOptions(paths=tuple(map(str, paths)), **settings)
    return preparing.prepare(
        find_data_spec("causal"), data, tokenizer, Path(tempfile.mkdtemp(prefix=".store", dir=".")), given
    )


@cache
def _usual_tokenizer():
    return Tokenizer("test", stock_tokenizer(), {})


def examples(store):
    store = store if isinstance(store, Store) else Store(Path(store))
    return [(ids.tolist(), trained.astype(int).tolist()) for ids, trained in store]


def texts(store):
    """The documents, less their end token. The tokenizer is over bytes, so this is exactly what was read."""
    return [_usual_tokenizer().hf_tokenizer.decode(ids[:-1]) for ids, _ in examples(store)]


def trained_texts(stock, example):
    """The text of each run of targets."""
    runs = []
    for place, (number, trained) in enumerate(zip(example.ids.tolist(), example.trained, strict=True)):
        if trained:
            runs[-1].append(number) if example.trained[place - 1] else runs.append([number])
    return [stock.decode(run) for run in runs]


class Recorder(Callback):
    """Keeps what a run logs, and its `run`, whose `config` has every default filled in."""

    def __init__(self):
        self.run = None
        self.steps = []
        self.evaluations = []

    def on_train_begin(self, trainer):
        self.run = trainer.run

    def on_step_end(self, trainer, metrics):
        self.steps.append(metrics)

    def on_evaluate(self, trainer, metrics):
        self.evaluations.append(metrics)


def train(model, records, out="run", *, data=None, plan=None, optimizer=None, machine=None, **others):
    """Train through the library, on the CPU in fp32 unless told. Returns the run, and the saved weights."""
    recorder = Recorder()
    config = commands.TrainConfig(
        model=options.ModelOptions(name=str(model)),
        data=options.DataOptions(paths=(jsonl("data.jsonl", records),), **data or {}),
        out=out,
        plan=options.PlanOptions(**plan or {}),
        optimizer=options.OptimizerOptions(**optimizer or {}),
        machine=options.TrainingMachineOptions(**{"device": "cpu", "precision": "fp32"} | (machine or {})),
        **others,
    )
    Trainer.of_job(Job(config), [recorder]).fit()
    return recorder.run, load(f"{out}/model").state_dict()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def stock_loss(model, sequences):
    """The mean loss of (ids, trained) pairs, each run alone through the stock model and the stock loss."""
    total = count = 0
    for ids, trained in sequences:
        ids = torch.as_tensor(ids, device=model.device).long()[None]
        labels = ids.where(torch.as_tensor(trained, device=model.device).bool(), -100)
        targets = int((labels[:, 1:] != -100).sum())
        total, count = total + model(input_ids=ids, labels=labels, use_cache=False).loss * targets, count + targets
    return total / count


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in tensors])


def gradient(module):
    found = flat(torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters())
    module.zero_grad()
    return found


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


def packed_errors(model, lengths, precision="fp32", *, probed=None, few_sizes=False):
    """Relative errors of loss and gradient, for random sequences with random targets in one micro-batch."""
    import numpy as np

    from padless.batching.assignment import BatchLayout
    from padless.batching.collate import collate
    from padless.models.kinds import DECODER
    from padless.models.probing.measure import probe_loss
    from padless.models.probing.probe import probe
    from padless.planning.host_batch import HostBatch

    draws = np.random.default_rng(1)
    sequences = [
        (draws.integers(model.config.get_text_config().vocab_size, size=n), draws.random(n) < 0.7) for n in lengths
    ]
    for _, trained in sequences:
        trained[-1] = True
    model.set_attn_implementation("eager")
    expected = stock_loss(model, sequences)
    expected.backward()
    expected_gradient = gradient(model)

    probed = (
        probed() if probed else probe(model, DECODER, "tiny", precision, BatchLayout(4096, few_sizes=few_sizes), 256)
    )
    ids, trained = (np.concatenate(part) for part in zip(*sequences, strict=True))
    batch = collate(HostBatch.shifted(ids, trained, np.array(lengths)), {}, probed.layout, model.device)
    loss = probed.packed(batch, probe_loss)["loss"] / len(batch.targets)
    loss.backward()
    return probed.result, abs(loss.item() / expected.item() - 1), relative(gradient(model), expected_gradient)


def counting(size=9999):
    """A tokenizer's folder in which the word `n` is the id n."""
    if not Path(".counting").exists():
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(size)}, unk_token="9998"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="9997").save_pretrained(".counting")
    return Path(".counting")


def numbered_records(lengths, first=0):
    """Documents whose ids count up through all of them, and their targets."""
    starts = list(itertools.accumulate(map(int, lengths), initial=first))
    records = [{"input_ids": list(range(start, stop))} for start, stop in itertools.pairwise(starts)]
    return records, [number for record in records for number in record["input_ids"][1:]]


def numbered(lengths, first=0):
    records, targets = numbered_records(lengths, first)
    stock = transformers.AutoTokenizer.from_pretrained(counting())
    return stored(jsonl(f"{first}.jsonl", records), stock=stock), targets


def targets_of(batch):
    """Of numbered documents, in which each target follows the id before it."""
    scored = batch.labels != -100
    assert torch.equal(batch.labels[scored], batch.input_ids[scored] + 1)
    return batch.labels[scored].tolist()
