"""A whole GRPO loop, which teaches a chat model to answer in few words: python grpo.py MODEL STEPS"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import padless

QUESTIONS = ["What is a kestrel?", "Why is the sky blue?", "What does HTTP 404 mean?", "How do magnets work?"]
ROLLOUTS = 8
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": 48}

name, steps = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
end = tokenizer.eos_token_id


def reward(answer):
    """Minus the number of different tokens. Put your own here."""
    return -float(len(set(answer)))


for step in range(int(steps)):
    messages = [{"role": "user", "content": QUESTIONS[step % len(QUESTIONS)]}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    written = model.generate(torch.tensor([prompt] * ROLLOUTS), eos_token_id=end, pad_token_id=end, **SAMPLING)
    answers = [ids[: ids.index(end) + 1] if end in ids else ids for ids in written[:, len(prompt) :].tolist()]
    rewards = torch.tensor([reward(answer) for answer in answers])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    # The group runs as one packed forward pass, in which the prompt is computed once.
    sequences = [prompt + answer for answer in answers]
    trained = [[False] * len(prompt) + [True] * len(answer) for answer in answers]
    logprobs = padless.logprobs(model, sequences, trained)

    # With one update for each group, the policy is the one that sampled, so GRPO's ratio needs no clipping.
    loss = -(advantages * torch.stack([values.mean() for values in logprobs])).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: mean reward {rewards.mean():.3f}")

model.save_pretrained("tuned")
tokenizer.save_pretrained("tuned")
