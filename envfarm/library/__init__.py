"""`envfarm.run`: the `run` command, inside a process that is not ours."""
