"""`python -m nerfkit`, which is the `nerfkit` command."""

import sys

from nerfkit.cli import main

if __name__ == "__main__":
    sys.exit(main())
