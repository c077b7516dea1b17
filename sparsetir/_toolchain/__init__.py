"""Native compilers and the cache of what they produce."""
