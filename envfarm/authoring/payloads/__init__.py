"""Programs that hacks plant in a guest. They are read as text, and never run on the host.

A Python one is either a whole file, or has `run(module, ...)`, where `module` is the globals of the
file that it is planted in. A task's Python may be old, so they keep to the syntax of 3.8.
"""
