"""Each task's network."""

from padless.tasks.causal import CausalNetwork
from padless.tasks.masked import MaskedNetwork
from padless.tasks.network import Network
from padless.tasks.translation import TranslationNetwork

NETWORKS: dict[str, type[Network]] = {kind.task: kind for kind in (CausalNetwork, MaskedNetwork, TranslationNetwork)}
