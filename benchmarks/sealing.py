"""Command prefixes for libraries that call outside addresses. They leave only loopback."""

NO_NETWORK = ("bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent")
SEALED = (*NO_NETWORK, "--unshare-pid", "--proc", "/proc")
"""With a PID namespace too, so that nothing which the command starts can outlive it."""
