"""Masked language modeling, as in BERT, with or without next-sentence prediction."""
