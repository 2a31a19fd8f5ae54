"""The optimizers, by their names in --optimizer."""

from dataclasses import dataclass

from padless.optim.muon import MuonUpdater
from padless.optim.thor import Thor
from padless.optim.updater import AdamWUpdater, LambUpdater, MomentumUpdater, Updater


@dataclass(frozen=True)
class OptimizerKind:
    updater: type[Updater]
    states: int  # The numbers that it keeps for each weight, from which memory and disk space are estimated.
    counts_every_token: bool = False  # It reads the layers' inputs, so a batch may hold neither padding nor filler.


OPTIMIZERS = {
    "adamw": OptimizerKind(AdamWUpdater, states=2),
    "lamb": OptimizerKind(LambUpdater, states=2),
    "momentum": OptimizerKind(MomentumUpdater, states=1),
    "muon": OptimizerKind(MuonUpdater, states=1),  # Two for the embeddings and the head.
    "thor": OptimizerKind(Thor, states=1, counts_every_token=True),
}
