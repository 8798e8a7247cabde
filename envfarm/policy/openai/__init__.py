"""The one client for OpenAI-compatible servers. It is imported only when a spec names it."""
