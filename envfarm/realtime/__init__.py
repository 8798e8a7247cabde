"""`envfarm learn`: trains on what a server recorded, and hands each update to the release gate."""
