"""The optimizers, by their names in --optimizer."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from padless.config.options import OptimizerOptions
from padless.optim.eight_bit import EightBitUpdater
from padless.optim.muon import MuonUpdater
from padless.optim.thor import Thor
from padless.optim.updater import AdamWUpdater, LambUpdater, MomentumUpdater, Updater, trained_bytes


@dataclass(frozen=True)
class OptimizerKind:
    updater: type[Updater]
    counts_every_token: bool = False  # It reads the layers' inputs, so a batch may hold neither padding nor filler.


OPTIMIZERS = {
    "adamw": OptimizerKind(AdamWUpdater),
    "lamb": OptimizerKind(LambUpdater),
    "momentum": OptimizerKind(MomentumUpdater),
    "muon": OptimizerKind(MuonUpdater),
    "thor": OptimizerKind(Thor, counts_every_token=True),
}
_ADAMW_IN_8_BITS = OptimizerKind(EightBitUpdater)


def optimizer_kind(options: OptimizerOptions) -> OptimizerKind:
    if options.dtype == "8bit":
        return _ADAMW_IN_8_BITS
    return OPTIMIZERS[options.name]


def state_bytes(model: PreTrainedModel, options: OptimizerOptions) -> int:
    """Return what the optimizer and any average of the weights keep. The model may be on the meta device."""
    average = trained_bytes(model) if options.smoothing else 0
    return optimizer_kind(options).updater.state_bytes(model) + average
