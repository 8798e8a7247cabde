"""Images, snapshots and VMs, and the admission that shares one host among them."""
