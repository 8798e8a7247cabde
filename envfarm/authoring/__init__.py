"""Tools for a task's author. They drive the controller as any other user of it would."""
