"""How outputs name the program that made them."""

from importlib import metadata

NAME = "slabseg"

try:
    VERSION = metadata.version(NAME)
except metadata.PackageNotFoundError:
    VERSION = "uninstalled"
