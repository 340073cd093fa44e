"""From a labelled folder to a trained network: patches, augmentation, the loop and its scores."""
