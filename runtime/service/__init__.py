"""`slabseg serve`. Scans arrive in a spool, a worker process segments them, and couriers deliver the results."""
