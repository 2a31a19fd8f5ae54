# Fine-tune a chat model on your conversations. See docs/tutorials/chats.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: chats.jsonl
out: run
eval:
  fraction: 0.1
plan:
  max_length: 2048  # A longer chat is cut after its last whole answer.
  step_examples: 8  # Chats in a step.
  epochs: 3
optimizer:
  lr: 1e-4  # High, as the sample makes few steps. With thousands of chats, leave it to the default.
