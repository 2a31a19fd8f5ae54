# Go on training a base model on your documents. See docs/tutorials/continue-pretraining.md.
model: HuggingFaceTB/SmolLM2-135M
data: notes.jsonl
out: run
eval:
  fraction: 0.1  # Of the documents. With a large corpus, 0.01 is plenty.
plan:
  max_length: 1024  # A longer document is split.
  epochs: 1
optimizer:
  lr: 5e-5
