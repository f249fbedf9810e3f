"""Find a model, load it as a policy or frozen, and check its fast path."""
