"""Policies: what chooses the tool calls, and the trainer that improves one."""
