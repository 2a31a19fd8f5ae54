"""A tokenizer from one file alone: a tokenizer.json, a SentencePiece model, or BERT's vocab.txt."""

import shutil
import tempfile
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from padless.data.encoding.pipeline import CONFIG, PIPELINE, class_name, with_config
from padless.errors import UserError
from padless.files import hub
from padless.files.paths import read_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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


def from_file(file: Path) -> "PreTrainedTokenizerBase":
    """Return the tokenizer in the file, whose suffix says which kind it is."""
    if file.suffix == ".json":
        return from_backend(tokenizers.Tokenizer.from_str(read_text(file)))
    if file.suffix in (".model", ".spm"):
        return _from_sentencepiece(file)
    if file.suffix == ".txt":
        return _from_vocab_txt(file)
    raise ValueError("its name does not end in .json, .model or .txt")


def _from_vocab_txt(file: Path) -> "PreTrainedTokenizerBase":
    entries = read_text(file).removesuffix("\n").split("\n")  # Not `splitlines`: U+2028 is an entry of Chinese BERT's.
    if "[UNK]" not in entries:
        raise UserError(f"{file}: has no line [UNK], so it is not BERT's vocab.txt. Give --tokenizer another file.")
    vocabulary = {entry: token_id for token_id, entry in enumerate(entries)}
    is_cased = any(entry.isalpha() and entry != entry.lower() for entry in entries)
    strip_accents = False if _has_marks(vocabulary) else None  # None strips them if it lower-cases.
    return wordpiece(vocabulary, lower_case=not is_cased, strip_accents=strip_accents)


def from_backend(backend: tokenizers.Tokenizer, **settings: object) -> "PreTrainedTokenizerBase":
    """Return transformers' tokenizer around the backend, with each special token found by its usual names."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = backend.get_vocab()
    for role, usual_names in _USUAL_NAMES.items():
        present = [token for token in usual_names if token in vocabulary]
        if present:
            settings[role] = present[0]
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def wordpiece(vocabulary: dict[str, int], *, lower_case: bool, strip_accents: bool | None) -> "PreTrainedTokenizerBase":
    from transformers import BertTokenizer

    return BertTokenizer(vocab=vocabulary, do_lower_case=lower_case, strip_accents=strip_accents)


def lower_cased(name: str, hf_tokenizer: "PreTrainedTokenizerBase", files: dict[str, bytes]) -> dict[str, bytes]:
    """Make the tokenizer lower-case text, and return its files so changed. Marks stay if the vocabulary has them."""
    normalizer = hf_tokenizer.backend_tokenizer.normalizer if hasattr(hf_tokenizer, "backend_tokenizer") else None
    if normalizer is None or not isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        raise UserError(
            f"--lower-case needs a WordPiece tokenizer such as BERT's, and {name} is not one. Leave it out."
        )
    if normalizer.lowercase:
        return files
    normalizer.lowercase = True
    if normalizer.strip_accents is None and _has_marks(hf_tokenizer.get_vocab()):
        normalizer.strip_accents = False
    files = with_config(files, do_lower_case=True, strip_accents=normalizer.strip_accents)
    return files | {PIPELINE: hf_tokenizer.backend_tokenizer.to_str().encode()}


def _has_marks(vocabulary: dict[str, int]) -> bool:
    """Return whether it holds the accents and vowel signs that BERT's uncased vocabularies were made without."""
    letters = set(unicodedata.normalize("NFD", "".join(vocabulary)))
    return any(unicodedata.category(letter) == "Mn" for letter in letters)


def _from_sentencepiece(file: Path) -> "PreTrainedTokenizerBase":
    import sentencepiece
    from transformers import PreTrainedTokenizerFast

    processor = sentencepiece.SentencePieceProcessor(model_file=str(file))
    with tempfile.TemporaryDirectory() as folder:  # Alone, so that no file beside it has a say.
        shutil.copy(file, Path(folder, "tokenizer.model"))
        hf_tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if hf_tokenizer(_SAMPLE, add_special_tokens=False).input_ids != processor.encode(_SAMPLE):
        raise UserError(
            f"{file}: transformers converts this model to one that gives other ids than SentencePiece. "
            "Upgrade transformers, or give --tokenizer the model's folder."
        )
    return hf_tokenizer


def save(hf_tokenizer: "PreTrainedTokenizerBase", folder: Path) -> None:
    """Save the tokenizer under a class name that transformers 4 knows too."""
    hf_tokenizer.save_pretrained(folder)
    config = hub.read_files(folder, (CONFIG,))
    hub.write_files(folder, with_config(config, tokenizer_class=class_name(hf_tokenizer)))
