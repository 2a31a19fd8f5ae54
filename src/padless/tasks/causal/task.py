"""Next-token prediction."""

from dataclasses import dataclass

from padless.tasks.causal.data import DATA_SPEC
from padless.tasks.language_modeling import LanguageModeling


@dataclass(frozen=True)
class CausalTask(LanguageModeling):
    name = "causal"


TASK = CausalTask(DATA_SPEC)
