# padless train examples/mixture.yaml, from a folder that holds the four files named here.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: mixed
sources:
  # Read once in each epoch, which sets the run's length.
  - name: support
    data: chats.jsonl
    eval_fraction: 0.1
  # Read three times. Each record gets one of the templates, and 0, 1 or 2 others before it.
  - name: glossary
    data: glossary.csv
    repeats: 3
    templates:
      - {prompt: "What is {term}?", answer: "{meaning}"}
      - {prompt: "Name this: {meaning}", answer: "{term}"}
    demonstrations: [2, 1, 1]
  # A fifth of each step, against forgetting. Only the start of the file is read.
  - name: replay
    data: web.jsonl
    share: 0.2
    max_tokens: 50M
eval:
  paths:
    general: web-held-out.jsonl
  every: 100
plan:
  epochs: 1
