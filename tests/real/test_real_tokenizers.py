"""Published tokenizers against their own tokenizer.json."""

from pathlib import Path

import pytest
import tokenizers
import transformers

from padless.data.encoding.tokenizer import load_tokenizer
from padless.files import hub
from tests.real.served import served

pytestmark = pytest.mark.slow
TEXT = "Steps:\n\n1. Take  2½ cups (1,234 g) of naïve Mehl.\n\t東京 "


@pytest.mark.parametrize(
    ("name", "saved_class"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "TokenizersBackend"),
        ("FacebookAI/roberta-base", "RobertaTokenizer"),
        ("google-t5/t5-small", "T5Tokenizer"),
    ],
)
def test_trained_and_saved_ids_are_those_of_tokenizer_json(name, saved_class):
    expected = tokenizers.Tokenizer.from_file(str(hub.locate(served(name)) / "tokenizer.json")).encode(TEXT).ids
    tokenizer = load_tokenizer(name)
    hub.write_files(Path("saved"), tokenizer.standalone_files())
    saved = transformers.AutoTokenizer.from_pretrained("saved")
    assert tokenizer.hf_tokenizer(TEXT).input_ids == saved(TEXT).input_ids == expected
    assert type(saved).__name__ == saved_class
