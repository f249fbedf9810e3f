"""What scores an episode: built-in verifiers and users' functions."""
