"""A list of chores, kept in a file."""
