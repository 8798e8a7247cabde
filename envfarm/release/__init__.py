"""Gates between a checkpoint and the traffic of `envfarm serve`."""
