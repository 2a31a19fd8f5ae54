"""Each task's network."""

from padless.models.packed import PackedModel
from padless.tasks.causal.task import CausalNetwork
from padless.tasks.masked.task import MaskedNetwork
from padless.tasks.translation.task import TranslationNetwork

NETWORKS: dict[str, type[PackedModel]] = {
    kind.task: kind for kind in (CausalNetwork, MaskedNetwork, TranslationNetwork)
}
