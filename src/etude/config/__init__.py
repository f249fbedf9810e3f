"""Settings: their tables, and how a config is read and refused. It needs no torch."""
