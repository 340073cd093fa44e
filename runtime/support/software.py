"""How outputs name the program that made them. The package's metadata takes its version from here."""

NAME = "slabseg"
VERSION = "0.2.0"
