"""The report page. Nothing here imports torch."""
