"""From rows, in any of the usual layouts, to tasks."""
