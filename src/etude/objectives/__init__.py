"""Pure tensor functions: every formula, written once."""
