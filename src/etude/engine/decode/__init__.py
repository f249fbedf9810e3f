"""Sampling: the interface that every sampler has, and the built-in one."""
