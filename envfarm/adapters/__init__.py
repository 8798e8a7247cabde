"""The farm inside other tools. Each module needs its tool, so nothing here imports them."""
