"""The user's own agent, which calls the policy as it would a chat server."""
