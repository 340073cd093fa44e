"""The tests of `slabseg serve`. Every connection stays on loopback, or in a network namespace of its own."""
