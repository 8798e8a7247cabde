"""The programs that can run a VM."""
