"""`etude eval`: avg@k and pass@k of a model, or of two side by side, with confidence intervals."""
