"""Causal language modeling: predict the next token of documents and of the answers in chats."""
