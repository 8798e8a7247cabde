"""Starts a training process. `envfarm_trainer.process` is its only caller."""

import gc
import os

if __name__ == "__main__":
    # Libraries print, even on import, so responses get standard output to themselves first.
    response_fd = os.dup(1)
    os.dup2(2, 1)
    # Importing torch makes millions of objects that live for ever. Scanning them wastes seconds.
    gc.disable()
    from envfarm_trainer.worker import main

    gc.freeze()
    gc.enable()
    main(response_fd)
