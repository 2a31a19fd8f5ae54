"""Models that start from nothing. Each is a folder, as on the Hub, without weights or a tokenizer."""
