"""reset, step and grade, for a trainer that is not ours."""
