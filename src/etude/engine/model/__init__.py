"""Run a transformers model: its body on a tree of tokens, and its head in chunks."""
