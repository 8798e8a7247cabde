"""The checks behind `envfarm doctor --cluster`. They reach each node the way that a run does."""
