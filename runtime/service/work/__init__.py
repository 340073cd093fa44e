"""Running jobs, in a process that a scan may kill without harm to the service."""
