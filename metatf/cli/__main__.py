"""`python -m metatf.cli`."""

import sys

from metatf.cli import main

if __name__ == "__main__":
    sys.exit(main())
