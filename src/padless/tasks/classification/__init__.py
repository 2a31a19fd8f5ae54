"""One label, several or a number, for a text, a pair of texts or a chat."""
