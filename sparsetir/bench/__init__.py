"""What `sparsetir bench` runs. Nothing here is a public API.

An operator's benchmark is one module whose `cases` yields `Entry` objects; checking, timing and
the table are shared.
"""
