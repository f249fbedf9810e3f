"""The reward that asks a chat endpoint."""
