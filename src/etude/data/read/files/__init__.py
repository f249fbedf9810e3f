"""From files, folders, hub names and objects to rows."""
