"""`demo`: from the standard library's docstrings to a tiny Llama, through the ordinary `train`."""

import ast
import json
import sysconfig
import tempfile
from pathlib import Path

import tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from padless.cli.generate import generator
from padless.cli.train import run_train
from padless.config import commands, options
from padless.data.encoding import bare
from padless.errors import UserError
from padless.files.paths import is_vacant
from padless.reports.terminal import harmless

END = "<|endoftext|>"
VOCABULARY = 2048
MAX_LENGTH = 256
PROMPT = "Return the"
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}


def run_demo(config: commands.DemoConfig) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(config.out or scratch).expanduser()
        if not is_vacant(folder):
            raise UserError(f"{folder}: already holds something. Choose another --out.")
        start = folder / "start"
        data = folder / "docstrings.jsonl"
        out = folder / "run"
        texts = _docstrings()
        print(f"Training a tokenizer and a tiny Llama on {len(texts):,} docstrings of Python's standard library.")
        _write_start(start, texts)
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
        result = run_train(
            commands.TrainConfig(
                model=options.ModelOptions(name=str(start), from_scratch=True),
                data=options.DataOptions(paths=(str(data),)),
                out=str(out),
                eval=options.HeldOutOptions(fraction=0.05),
                plan=options.PlanOptions(steps=config.steps, step_tokens=2048),
                optimizer=options.OptimizerOptions(lr=3e-3, warmup_steps=config.steps // 10),
                checkpoints=options.CheckpointOptions(keep_last=2 if config.out else 0),
                machine=options.TrainingMachineOptions(cache_dir=str(folder / "cache")),
            )
        )
        trained = options.ModelOptions(name=str(out / "model"))
        sample = generator(commands.GenerateConfig(model=trained, max_new_tokens=60, temperature=0.6))(PROMPT)
    before, after = result.evaluations
    print(f"\nHeld-out loss: {before['loss']:.3f} before, {after['loss']:.3f} after")
    print(f"Sample: {PROMPT}{harmless(sample)}")
    if not config.out:
        print("That folder was temporary; `padless demo --out DIR` keeps it.")


def _docstrings() -> list[str]:
    """Return the standard library's docstrings, each once, lest it be both trained and held out. No module is run."""
    root = Path(sysconfig.get_path("stdlib"))
    texts = []
    for file in sorted(root.rglob("*.py")):
        if not _NOT_THE_LIBRARY.isdisjoint(file.relative_to(root).parts):
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, _DOCUMENTED) else None
            if text:
                texts.append(text.encode(errors="replace").decode())
    return list(dict.fromkeys(texts))


def _write_start(folder: Path, texts: list[str]) -> None:
    """Write the folder that the run starts from: a new tokenizer, and a config without weights."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=[END], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    bare.save(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END), folder)
    LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=MAX_LENGTH,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=backend.token_to_id(END),
    ).save_pretrained(folder)
