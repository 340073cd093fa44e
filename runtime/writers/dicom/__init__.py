"""Outputs that join the source's study."""
