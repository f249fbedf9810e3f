"""Weights and state that are spread over several processes."""
