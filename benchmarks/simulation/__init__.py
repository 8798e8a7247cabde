"""The real controller over simulated hosts, in virtual time."""
