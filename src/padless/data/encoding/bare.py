"""A tokenizer from one file alone: a tokenizer.json, a SentencePiece model, or BERT's vocab.txt."""

import shutil
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

import tokenizers

from padless.data.encoding.pipeline import CONFIG, PIPELINE, class_name, with_config
from padless.errors import UserError
from padless.files import hub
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


def from_file(file: Path) -> Any:
    if file.suffix == ".json":
        return from_backend(tokenizers.Tokenizer.from_str(read_text(file)))
    if file.suffix in (".model", ".spm"):
        return _sentencepiece(file)
    if file.suffix == ".txt":
        # Not `splitlines`: U+2028 is an entry of the Chinese vocabulary.
        entries = read_text(file).removesuffix("\n").split("\n")
        if "[UNK]" not in entries:
            raise UserError(f"{file}: has no line [UNK], so it is not BERT's vocab.txt. Give --tokenizer another file.")
        vocabulary = {entry: number for number, entry in enumerate(entries)}
        is_cased = any(entry.isalpha() and entry != entry.lower() for entry in entries)
        strip_accents = False if _has_marks(vocabulary) else None  # None strips them if it lower-cases.
        return wordpiece(vocabulary, lower_case=not is_cased, strip_accents=strip_accents)
    raise ValueError("its name does not end in .json, .model or .txt")


def from_backend(backend: Any, **settings: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    known = backend.get_vocab()
    named = {part: next((token for token in usual if token in known), None) for part, usual in _USUAL_NAMES.items()}
    settings |= {part: token for part, token in named.items() if token}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def wordpiece(vocabulary: dict[str, int], *, lower_case: bool, strip_accents: bool | None) -> Any:
    from transformers import BertTokenizer

    return BertTokenizer(vocab=vocabulary, do_lower_case=lower_case, strip_accents=strip_accents)


def lower_cased(name: str, stock: Any, files: dict[str, bytes]) -> dict[str, bytes]:
    """Make `stock` lower-case its text, and return its files so changed. Marks stay if the vocabulary has them."""
    normalizer = stock.backend_tokenizer.normalizer if hasattr(stock, "backend_tokenizer") else None
    if normalizer is None or not isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        raise UserError(
            f"--lower-case needs a WordPiece tokenizer such as BERT's, and {name} is not one. Leave it out."
        )
    if normalizer.lowercase:
        return files
    normalizer.lowercase = True
    if normalizer.strip_accents is None and _has_marks(stock.get_vocab()):
        normalizer.strip_accents = False
    files = with_config(files, do_lower_case=True, strip_accents=normalizer.strip_accents)
    return files | {PIPELINE: stock.backend_tokenizer.to_str().encode()}


def _has_marks(vocabulary: dict[str, int]) -> bool:
    """Whether it holds the accents and vowel signs that BERT's uncased vocabularies were made without."""
    letters = set(unicodedata.normalize("NFD", "".join(vocabulary)))
    return any(unicodedata.category(letter) == "Mn" for letter in letters)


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


def save(stock: Any, folder: Path) -> None:
    stock.save_pretrained(folder)
    hub.write_files(folder, with_config(hub.read_files(folder, (CONFIG,)), tokenizer_class=class_name(stock)))
