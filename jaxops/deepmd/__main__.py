"""``python -m jaxops.deepmd`` is ``jaxops-dp``, for where that is not on the path."""

import sys

from jaxops._launcher import main

if __name__ == "__main__":
    sys.exit(main())
