"""Other tools' models as model files."""
