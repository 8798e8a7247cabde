"""Puts back what a run sets for its whole process, once the last of several runs has ended."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from envfarm import plugins

_LOGGERS = ("envfarm", "transformers", "huggingface_hub")

_lock = threading.Lock()
_borrowers: set[object] = set()
_undo = ExitStack()


@contextmanager
def borrowing_the_process() -> Iterator[None]:
    with _lock:
        if not _borrowers:
            _undo.enter_context(plugins.forgetting_files())
            _undo.enter_context(_keeping_logging())
            _undo.enter_context(_keeping_torch_settings())
        _borrowers.add(borrower := object())
    try:
        yield
    finally:
        with _lock:
            _borrowers.remove(borrower)
            if not _borrowers:
                _undo.close()


@contextmanager
def _keeping_logging() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    own = logging.getLogger("envfarm")
    # The display shows each record, and a handler of the root's would show it again.
    propagates, own.propagate = own.propagate, False
    try:
        yield
    finally:
        own.propagate = propagates
        for logger, level in levels.items():
            logger.setLevel(level)


@contextmanager
def _keeping_torch_settings() -> Iterator[None]:
    """Neither library is imported for this: a run that sets them has done that."""
    torch, bars = sys.modules.get("torch"), sys.modules.get("transformers.utils.logging")
    threads = torch.get_num_threads() if torch else None
    had_bars = bars.is_progress_bar_enabled() if bars else True
    try:
        yield
    finally:
        if torch and threads:
            torch.set_num_threads(threads)
        bars = sys.modules.get("transformers.utils.logging")
        if bars and had_bars and not bars.is_progress_bar_enabled():
            bars.enable_progress_bar()
