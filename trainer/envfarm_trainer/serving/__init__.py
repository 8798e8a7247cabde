"""Answers a client's requests from sampled tokens, and follows a weight store meanwhile."""
