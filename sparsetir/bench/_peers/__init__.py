"""The rivals of each operator, each in every form that may be its fastest.

A function gives, by the peer's name, what prepares its forms. They need only NumPy and torch.
"""

from collections.abc import Callable

from sparsetir.bench._case import Call

Peers = dict[str, Callable[[], list[Call]]]
