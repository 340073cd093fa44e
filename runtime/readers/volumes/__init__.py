"""Formats that hold a whole volume, and stacks of pictures."""
