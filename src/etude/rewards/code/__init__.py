"""The `code` reward: a reply's Python, run against its row's tests in a sandbox."""
