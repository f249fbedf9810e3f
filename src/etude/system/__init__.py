"""What etude needs of the system and of Python: files, signals, threads and users' code."""
