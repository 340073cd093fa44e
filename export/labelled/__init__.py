"""Labelled scans, and how a mask is scored against them."""
