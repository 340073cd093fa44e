"""Files as release 0.1.0 wrote them. They are never written again: every later version must open them."""

from pathlib import Path

FOLDER = Path(__file__).parent
