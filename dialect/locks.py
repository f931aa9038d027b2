"""The locks of npuc, which a process can fork around.

A child gets a copy of each lock, and of what it guards, but not the thread that holds it. So `fork`
waits until no other thread holds or awaits one.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 1.0  # Seconds that a thread lets a fork go first. One that the fork awaits may need it.


class _Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._depths: dict[int, int] = {}  # Of each thread that is inside.
        self._forks = 0

    def enter(self) -> None:
        me = threading.get_ident()
        if me in self._depths:
            self._depths[me] += 1
            return
        with self._changed:
            if self._forks:
                self._changed.wait_for(lambda: not self._forks, _PATIENCE)
            self._depths[me] = 1

    def leave(self) -> None:
        me = threading.get_ident()
        self._depths[me] -= 1
        if not self._depths[me]:
            with self._changed:
                del self._depths[me]
                if self._forks:
                    self._changed.notify_all()

    def close(self) -> None:
        self._changed.acquire()
        self._forks += 1
        self._changed.wait_for(lambda: self._depths.keys() <= {threading.get_ident()})

    def reopen(self) -> None:
        self._forks -= 1
        self._changed.notify_all()
        self._changed.release()

    def reopen_in_child(self) -> None:
        self._changed, self._forks = threading.Condition(), 0


_gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.close, after_in_parent=_gate.reopen, after_in_child=_gate.reopen_in_child
    )


class Lock:
    """For `with`. The thread that holds it may take it again."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0  # How often it is held.

    def __enter__(self) -> None:
        _gate.enter()
        try:
            self._lock.acquire()
        except BaseException:
            _gate.leave()
            raise
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._lock.release()
        _gate.leave()

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Takes it only if no thread has it, not even this one. It is for finalizers."""
        if self._depth or not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            with self:
                yield True
        finally:
            self._lock.release()
