"""padless.Trainer with a callback that stops once the held-out loss is low enough: python callbacks.py MODEL DATA"""

import sys

import padless


class StopAtLoss(padless.Callback):
    def __init__(self, goal):
        self.goal = goal

    def on_evaluate(self, trainer, metrics):
        if trainer.rank == 0:
            print(f"step {metrics['step']} of {trainer.total_steps}: held-out loss {metrics['loss']:.3f}")
        if metrics["loss"] < self.goal:
            trainer.request_stop()


name, data = sys.argv[1:]
trainer = padless.Trainer(name, data, callbacks=[StopAtLoss(1.5)], out="run", eval_fraction=0.05, eval_every=10)
trainer.fit()
trainer.model.save_pretrained("tuned")
