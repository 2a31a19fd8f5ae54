"""Next-token prediction."""

from dataclasses import dataclass

from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.served import served
from padless.tasks.causal.data import DATA_SPEC
from padless.tasks.language_modeling import LanguageModeling
from padless.tasks.task import TrainedOn


@dataclass(frozen=True)
class CausalTask(LanguageModeling):
    name = "causal"

    def tokenizer_to_save(self, tokenizer: Tokenizer, trained_on: TrainedOn) -> Tokenizer:
        return served(tokenizer, trained_on.encodings, trained_on.stop_ids, from_scratch=trained_on.from_scratch)


TASK = CausalTask(DATA_SPEC)
