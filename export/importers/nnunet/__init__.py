"""nnU-Net v2's folders, plans and networks."""
