"""A whole training loop: python custom_loop.py MODEL DATA"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import padless

name, data = sys.argv[1:]
store = padless.prepare(data, tokenizer=name, out="store")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
share = padless.wrap(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
for step in padless.Loader(store, max_length=256, step_tokens=8192, micro_tokens=2048):
    for batch in step:
        share(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("tuned")
AutoTokenizer.from_pretrained(name).save_pretrained("tuned")
