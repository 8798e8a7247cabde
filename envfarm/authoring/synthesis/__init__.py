"""Makes tasks from a Python repository and its pytest suite.

The host only reads and parses the repository. All of its code runs in VMs.
"""
