"""padless inside transformers' Trainer: python trainer.py MODEL DATA"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import padless

name, data = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
trainer = Trainer(model, TrainingArguments("checkpoints", num_train_epochs=2, learning_rate=2e-5))

store = padless.prepare(data, tokenizer=name, out="store")
loader = padless.Loader(store, max_length=256, step_tokens=8192, micro_tokens=2048)
padless.attach(trainer, loader)

trainer.train()
trainer.save_model("tuned")
AutoTokenizer.from_pretrained(name).save_pretrained("tuned")
