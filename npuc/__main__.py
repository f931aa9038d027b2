"""`python -m npuc`, for where the scripts' folder is not on PATH."""

import sys

from npuc.cli import main

if __name__ == "__main__":
    sys.exit(main())
