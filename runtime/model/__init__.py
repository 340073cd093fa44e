"""The model file: what it holds, and how it is read and checked."""
