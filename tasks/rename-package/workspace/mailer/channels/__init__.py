"""Formatters, loaded by name from channels.ini."""
