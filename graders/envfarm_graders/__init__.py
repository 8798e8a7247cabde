"""The built-in graders, registered through entry points as any plugin is."""
