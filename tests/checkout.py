"""Where the files beside the package are."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
