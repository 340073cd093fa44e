"""`slabseg batch`: every scan under a folder, on this machine or on a Ray cluster."""
