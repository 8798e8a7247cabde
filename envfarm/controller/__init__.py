"""The controller: runs groups of rollouts, and feeds them to the run directory and trainer."""
