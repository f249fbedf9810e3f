"""Images: from a row to the tokens that stand for them in a prompt."""
