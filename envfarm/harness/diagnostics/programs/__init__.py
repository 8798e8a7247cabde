"""Programs that run in the guest, on whatever version of Python or Node it has."""
