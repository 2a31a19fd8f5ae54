"""What padless does with each text architecture of the installed transformers."""
