"""Rollouts make episodes: from the data, or by sampling."""
