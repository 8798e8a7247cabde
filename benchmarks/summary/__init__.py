"""Self-summary, shown with the tiny MoE."""
