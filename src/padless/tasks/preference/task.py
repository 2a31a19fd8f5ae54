"""Preference tuning. S is the sum of an answer's log-probabilities, and R is S less the reference's."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.batching.micro_batch import MicroBatch
from padless.config import defaults
from padless.config.defaults import OptimizerDefaults
from padless.config.options import PreferenceOptions
from padless.config.task_settings import from_config
from padless.config.tree import Section, leaves
from padless.data.encoding.encoder import COMPARED
from padless.data.store.manifest import Ledger
from padless.models.packed import PackedModel, Sums
from padless.models.source import ModelSource
from padless.tasks.language_modeling import by_label
from padless.tasks.preference.data import DATA_SPEC
from padless.tasks.preference.encoder import BAD, GOOD
from padless.tasks.preference.splitters import NLL_LOSS
from padless.tasks.task import Scores, Task

REFERENCE = "reference_logprob"


@dataclass(frozen=True)
class PreferenceTask(Task):
    name = "preference"
    flags = tuple(leaf.flag for leaf in leaves(PreferenceOptions))
    optimizer_defaults = OptimizerDefaults(lr=1e-6, lora_lr=1e-5, beta2=0.999, warmup_ratio=0.1)
    default_dropout = 0.0  # The reference has none, so any would be taken for a reward.
    metric_names = ("loss", "reward_accuracy", "reward_margin")

    preference: PreferenceOptions = from_config(PreferenceOptions())

    @property
    def settings(self) -> PreferenceOptions:
        return defaults.preference(self.preference)

    @property
    def beta(self) -> float:
        assert self.settings.beta
        return self.settings.beta

    @property
    def label_weights(self) -> tuple[float, float]:
        """KTO's, of a good answer and of a bad one."""
        settings = self.settings
        assert settings.desirable_weight is not None and settings.undesirable_weight is not None
        return settings.desirable_weight, settings.undesirable_weight

    @property
    def precomputes(self) -> bool:
        return self.preference.has_reference

    @property
    def reference_model(self) -> str | None:
        return self.preference.reference_model

    @property
    def has_step_statistics(self) -> bool:
        return self.preference.loss == "kto"

    def precompute(self, model: PackedModel, batch: MicroBatch) -> Sums:
        return {REFERENCE: _logprobs(model, batch)}

    def step_statistics(self, model: PackedModel, batch: MicroBatch) -> Sums:
        """Return the sum of R over KTO's counterparts: each prompt with its partner's answer."""
        return {"kl": (_logprobs(model, batch) - batch.extras[REFERENCE]).sum()}

    def loss(self, model: PackedModel, batch: MicroBatch) -> Sums:
        if self.preference.loss == "kto":
            return self._kto_sums(model, batch)
        token_logprobs = model.run(batch).token_logprobs()
        is_answer = _is_answer(batch)
        logprobs = model.sum_by_sequence(batch, token_logprobs * is_answer)
        lengths = model.sum_by_sequence(batch, is_answer)
        rewards = logprobs - batch.extras[REFERENCE] if self.precomputes else logprobs / lengths
        losses = self._pair_losses(rewards, lengths)
        gaps = _gaps(rewards.detach())
        sums = {
            "loss": losses.sum(),
            "reward_accuracy": (gaps > 0).sum(dtype=torch.float32),
            "reward_margin": self.beta * gaps.sum(),
            "chosen_logprob": logprobs[0::2].detach().sum(),
            "rejected_logprob": logprobs[1::2].detach().sum(),
        }
        if NLL_LOSS in batch.counts:
            nll = -model.sum_by_sequence(batch, token_logprobs)[0::2]
            sums[NLL_LOSS] = nll.sum()
            losses = losses + nll * batch.counts["loss"] / batch.counts[NLL_LOSS]
        return sums | by_label(batch, losses, slice(0, None, 2))

    def _pair_losses(self, rewards: Tensor, lengths: Tensor) -> Tensor:
        """Return [pairs]. `rewards` are each side's R or, for a loss with no reference, its S over its length."""
        settings = self.settings
        beta = self.beta
        match settings.loss:
            case "dpo":
                return -F.logsigmoid(beta * _gaps(rewards))
            case "ipo":
                return (_gaps(rewards / lengths) - 1 / (2 * beta)).square()
            case "simpo":
                assert settings.simpo_gamma is not None
                return -F.logsigmoid(beta * _gaps(rewards) - settings.simpo_gamma)
        below_zero = rewards.clamp(max=-torch.finfo(torch.float32).eps)  # A certain answer has infinite odds.
        log_odds = rewards - torch.log(-torch.expm1(below_zero))
        return -beta * F.logsigmoid(_gaps(log_odds))

    def _kto_sums(self, model: PackedModel, batch: MicroBatch) -> Sums:
        logprobs = _logprobs(model, batch)
        rewards = logprobs - batch.extras[REFERENCE]
        is_good = batch.extras["label"] > 0
        kl = (batch.statistics["kl"] / batch.counts["loss"]).clamp(min=0)
        advantages = torch.where(is_good, rewards - kl, kl - rewards)
        weights = torch.where(is_good, *self.label_weights)
        losses = weights * torch.sigmoid(-self.beta * advantages)
        sums = {
            "loss": losses.sum(),
            "reward_accuracy": (advantages > 0).sum(dtype=torch.float32),
            "kl": kl * batch.num_sequences,
        }
        for side, is_of_side in (("chosen", is_good), ("rejected", ~is_good)):
            sums[side] = is_of_side.sum(dtype=torch.float32)
            sums[f"{side}_reward"] = self.beta * (rewards.detach() * is_of_side).sum()
            sums[f"{side}_logprob"] = (logprobs.detach() * is_of_side).sum()
        return sums | by_label(batch, losses, slice(None))

    def metrics(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> Scores:
        """Under KTO a side's means are over its own answers, and are None where there is none."""
        if self.preference.loss != "kto":
            return super().metrics(sums, counts)
        means = super().metrics({name: sums[name] for name in ("loss", "reward_accuracy", "kl")}, counts)
        chosen = sums["chosen"]
        rejected = sums["rejected"]
        margin = None
        if chosen and rejected:
            margin = sums["chosen_reward"] / chosen - sums["rejected_reward"] / rejected
        return means | {
            "reward_margin": margin,
            "chosen_logprob": sums["chosen_logprob"] / chosen if chosen else None,
            "rejected_logprob": sums["rejected_logprob"] / rejected if rejected else None,
        }

    def scores(self, sums: Mapping[str, float], counts: Mapping[str, int]) -> Scores:
        scores = super().scores(sums, counts)
        scores["loss"] += scores.get(NLL_LOSS, 0)  # All that is trained on, as in a step.
        return scores | {"unit": "answer" if self.preference.loss == "kto" else "pair"}

    def describe(self, ledgers: Sequence[Ledger]) -> list[tuple[str, str]]:
        settings = self.settings
        numbers = [leaf for leaf in leaves(PreferenceOptions) if isinstance(leaf.value(settings), float)]
        text = ", ".join([settings.loss, *(f"{leaf.flag} {leaf.value(settings):g}" for leaf in numbers)])
        if self.precomputes:
            text += f"; the reference is {self.reference_model or 'the starting model'}"
        return [("Loss", text), *(self._imbalance(ledgers) if settings.loss == "kto" else [])]

    def _imbalance(self, ledgers: Sequence[Ledger]) -> list[tuple[str, str]]:
        """Return a line of advice if one of KTO's labels outweighs the other twice over."""
        notes = sum((Counter(ledger.notes) for ledger in ledgers), Counter())
        good_weight, bad_weight = self.label_weights
        good = (notes[COMPARED] + notes[GOOD]) * good_weight
        bad = (notes[COMPARED] + notes[BAD]) * bad_weight
        if not good or not bad:
            return [("", "only one label has any weight")]
        if max(good, bad) <= 2 * min(good, bad):
            return []
        label, flag = ("good", "--undesirable-weight") if good > bad else ("bad", "--desirable-weight")
        ratio = max(good, bad) / min(good, bad)
        return [("", f"{label} answers weigh {ratio:.3g} times as much as the others; raise {flag} by that factor")]

    def options_from_model(self, source: ModelSource, given: Collection[str]) -> dict[str, Section]:
        return {"preference": self.settings}  # So that the run records them.


def _logprobs(model: PackedModel, batch: MicroBatch) -> Tensor:
    """Return [sequences]: each one's S."""
    return model.sum_by_sequence(batch, model.run(batch).token_logprobs())


def _gaps(values: Tensor) -> Tensor:
    """Return [pairs]: the chosen side's value less the rejected side's."""
    return values[0::2] - values[1::2]


def _is_answer(batch: MicroBatch) -> Tensor:
    """Return [targets]: 1 for those of an answer, and 0 for those of a prompt, which ORPO has."""
    sequences = batch.target_sequences.long()
    if "prompt_targets" not in batch.extras:
        return torch.ones_like(sequences, dtype=torch.float32)
    places = torch.arange(len(sequences), device=sequences.device) - torch.searchsorted(sequences, sequences)
    return (places >= batch.extras["prompt_targets"][sequences]).float()


TASK = PreferenceTask(DATA_SPEC)
