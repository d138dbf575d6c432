"""`python -m nerfkit.train`, which is `nerfkit train`."""

import sys

from nerfkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
