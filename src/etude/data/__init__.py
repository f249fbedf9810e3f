"""From files and hub sets to Tasks, and from Tasks to token ids."""
