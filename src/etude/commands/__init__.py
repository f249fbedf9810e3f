"""One module or folder for each command. They are thin, and `cli` parses their words."""
