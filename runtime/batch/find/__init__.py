"""Finding every scan in an archive, from names and headers."""
