"""Keeps a forked child from waiting for a lock whose holder stayed in the parent."""

import functools
import os
import sys
import threading


def fork_safe_lock() -> threading.Lock:
    """A lock for which a fork waits. It is never freed, and its holder must take no other."""
    lock = threading.Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def _renew_property_locks() -> None:
    modules = [m for name, m in sys.modules.items() if name.partition(".")[0] == "sparsetir"]
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    for member in (member for cls in classes for member in vars(cls).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


# Until then, each cached_property has a lock, which a plan holds while it compiles.
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_renew_property_locks)
