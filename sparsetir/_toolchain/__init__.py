"""Native compilers and the cache of what they produce."""

# For what it registers, which an export needs too.
from sparsetir._toolchain import forks as forks
