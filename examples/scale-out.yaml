# Pretrain a small Llama from nothing, on any number of devices. See docs/tutorials/scale-out.md.
model:
  name: HuggingFaceTB/SmolLM2-135M  # Only its config and tokenizer are taken.
  from_scratch: true
  config: {num_hidden_layers: 2}  # Small enough to rehearse on a CPU. Remove this line for all 30 layers.
data: store
out: run
eval:
  fraction: 0.1
plan:
  max_length: 256
  step_tokens: 1024  # Of the whole step, on any number of ranks. With a large corpus, leave it to the default.
  steps: 40
optimizer:
  schedule: wsd  # Level until near the end, so that the run can be made longer on the way.
checkpoints:
  save_minutes: 15
