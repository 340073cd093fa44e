"""Running an imported network as its own tool does: on overlapping patches, whose outputs are blended."""
