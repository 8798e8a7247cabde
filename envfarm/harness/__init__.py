"""The tools that a policy works with, and the loop that runs them."""
