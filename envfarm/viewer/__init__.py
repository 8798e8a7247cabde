"""`envfarm view`: a run as a web page, served live or written to one file. It only ever reads."""
