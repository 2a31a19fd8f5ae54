"""The optimizers, by their names in --optimizer."""

from dataclasses import dataclass

from padless.config.options import OptimizerOptions
from padless.optim.eight_bit import EightBitUpdater
from padless.optim.muon import MuonUpdater
from padless.optim.thor import Thor
from padless.optim.updater import AdamWUpdater, LambUpdater, MomentumUpdater, Updater


@dataclass(frozen=True)
class OptimizerKind:
    updater: type[Updater]
    states: float  # What it keeps for each weight, in fp32 numbers. Memory and disk space are estimated from it.
    counts_every_token: bool = False  # It reads the layers' inputs, so a batch may hold neither padding nor filler.


OPTIMIZERS = {
    "adamw": OptimizerKind(AdamWUpdater, states=2),
    "lamb": OptimizerKind(LambUpdater, states=2),
    "momentum": OptimizerKind(MomentumUpdater, states=1),
    "muon": OptimizerKind(MuonUpdater, states=1),  # Two for the embeddings and the head.
    "thor": OptimizerKind(Thor, states=1, counts_every_token=True),
}
_ADAMW_IN_8_BITS = OptimizerKind(EightBitUpdater, states=0.5)


def optimizer_kind(options: OptimizerOptions) -> OptimizerKind:
    if options.dtype == "8bit":
        return _ADAMW_IN_8_BITS
    return OPTIMIZERS[options.name]
