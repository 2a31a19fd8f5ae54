"""Fine-tuning on chats that each have a reward: the higher it is, the more a chat counts.

python weighted.py MODEL FILE

Each record is a chat or a document with a "reward", such as {"prompt": "2 + 2?", "completion": "4", "reward": 0.9}.
"""

import sys
from dataclasses import dataclass

import torch

import padless

REWARDED_CHATS = padless.CausalData(extras=("reward",))


@dataclass(frozen=True)
class RewardWeighted(padless.Task):
    name = "reward-weighted"

    data: padless.CausalData = REWARDED_CHATS
    beta: float = 1.0  # The lower, the more the best chats count.

    def loss(self, model: padless.PackedModel, batch: padless.MicroBatch) -> dict[str, torch.Tensor]:
        logprobs = model.run(batch).token_logprobs()  # [targets]
        weights = torch.exp(batch.extras["reward"] / self.beta)  # [sequences]
        return {
            "loss": -(weights * model.sum_by_sequence(batch, logprobs)).sum(),
            "cross_entropy": -logprobs.sum(),
        }


if __name__ == "__main__":
    model, data = sys.argv[1:]
    trainer = padless.Trainer(model, data, task=RewardWeighted(beta=0.5), eval_fraction=0.1, out="weighted")
    print(trainer.fit())
