"""Records to examples: token ids, and which of them are targets."""
