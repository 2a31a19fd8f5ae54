"""A tokenizer from one file alone: a tokenizer.json, a SentencePiece model, or BERT's vocab.txt."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from padless.errors import UserError, warn
from padless.files.paths import read_text

# A tokenizer.json does not say which of its special tokens plays which part.
_USUAL_NAMES = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos_token": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>"),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("<mask>", "[MASK]"),
}
_SAMPLE = "The quick  brown fox (1,234) isn't naïve.\n\n\tÜber 東京 "


def from_file(file: Path, *, lower_case: bool) -> Any:
    if file.suffix == ".json":
        return from_backend(tokenizers.Tokenizer.from_str(read_text(file)))
    if file.suffix in (".model", ".spm"):
        return _sentencepiece(file)
    if file.suffix == ".txt":
        # Not `splitlines`: U+2028 is an entry of the Chinese vocabulary.
        entries = read_text(file).removesuffix("\n").split("\n")
        if "[UNK]" not in entries:
            raise UserError(f"{file}: has no line [UNK], so it is not BERT's vocab.txt. Give --tokenizer another file.")
        if not lower_case and not any(re.fullmatch("[A-Z]+", entry) for entry in entries):
            warn(f"{file} has no capital letters, so every word with one will be unknown. Pass --lower-case.")
        return wordpiece({entry: number for number, entry in enumerate(entries)}, lower_case=lower_case)
    raise ValueError("its name does not end in .json, .model or .txt")


def from_backend(backend: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    known = backend.get_vocab()
    named = {part: next((token for token in usual if token in known), None) for part, usual in _USUAL_NAMES.items()}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{part: token for part, token in named.items() if token})


def wordpiece(vocabulary: dict[str, int], *, lower_case: bool) -> Any:
    from transformers import BertTokenizer

    return BertTokenizer(vocab=vocabulary, do_lower_case=lower_case)


def lower_cased(stock: Any, name: str) -> Any:
    normalizer = stock.backend_tokenizer.normalizer
    if not isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        raise UserError(
            f"--lower-case needs a WordPiece tokenizer such as BERT's, and {name} is not one. Leave it out."
        )
    normalizer.lowercase = stock.do_lower_case = stock.init_kwargs["do_lower_case"] = True
    return stock


def _sentencepiece(file: Path) -> Any:
    import sentencepiece
    from transformers import PreTrainedTokenizerFast

    own = sentencepiece.SentencePieceProcessor(model_file=str(file))
    with tempfile.TemporaryDirectory() as folder:  # Alone, so that no file beside it has a say.
        shutil.copy(file, Path(folder, "tokenizer.model"))
        stock = PreTrainedTokenizerFast.from_pretrained(folder)
    if stock(_SAMPLE, add_special_tokens=False).input_ids != own.encode(_SAMPLE):
        raise UserError(
            f"{file}: transformers converts this model to one that gives other ids than SentencePiece. "
            "Upgrade transformers, or give --tokenizer the model's folder."
        )
    return stock


def class_name(stock: Any) -> str:
    """One that transformers 4 knows too."""
    return "PreTrainedTokenizerFast" if (name := type(stock).__name__) == "TokenizersBackend" else name


def save(stock: Any, folder: Path) -> None:
    stock.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"tokenizer_class": class_name(stock)}, indent=2))
