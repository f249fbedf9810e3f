"""Who attends to whom: in a prefix tree, and in the sampler's cache."""
