"""Documents and chats, as for the causal task, whose stores it shares."""

from padless.tasks.causal.data import CausalData

DATA_SPEC = CausalData()
