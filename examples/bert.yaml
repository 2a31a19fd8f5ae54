# Go on training BERT on your text. See docs/tutorials/bert.md.
task: masked
model: google-bert/bert-base-uncased
data: corpus.txt
out: run
eval:
  fraction: 0.1
masking:
  whole_word: true
plan:
  max_length: 128
  step_examples: 8  # Pieces in a step. With a large corpus, leave it to the default.
  epochs: 2
