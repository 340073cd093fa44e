"""MONAI bundles, as their inference config would run them."""
