"""Episodes of several turns, against tools and games."""
