"""Ways into a live VM: an SSH gateway, and the sessions that `envfarm shell` also uses.

The gateway runs on the host and speaks to the agent, so the guest has no sshd and sees no key.
"""
