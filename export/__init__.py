"""Trained network -> inference graph -> verified model file."""
