"""The `diagnostics` tool: runs the linters that an image has, and gives their findings one form."""
