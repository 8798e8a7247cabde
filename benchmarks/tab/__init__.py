"""Real-time RL on a small next-edit task, with simulated users."""
