"""Reads text that has a record on each line."""
