# Train a translation model from nothing. See docs/tutorials/translation.md.
task: translation
model: transformer-tiny
out: run
data:
  source: train.en
  target: train.de
  vocab_size: 150  # The sample has few words. Real text wants 8,000 to 32,000.
label_smoothing: 0.1
eval:
  source: dev.en
  target: dev.de
  select: chrf
plan:
  step_tokens: 400  # Of the target. With a large corpus, leave it to the default.
  epochs: 3
