"""From a scan's voxels to a cleaned mask, on any backend. `run.py` strings the steps together."""
