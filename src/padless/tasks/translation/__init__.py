"""Translation: an encoder-decoder predicts a target sentence from its source."""
