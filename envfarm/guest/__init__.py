"""The agent that runs as PID 1 inside each VM. Standard library only.

It boots from its own runtime, loads all its code, then moves into the task's root. So file calls
see the task's paths, and nothing that the task does to its files can reach the agent's.
"""
