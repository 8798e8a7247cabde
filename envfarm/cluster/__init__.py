"""A run on many hosts. Ray does membership, transport and the placement of processes."""
