"""The same as `knot train`."""

import sys

from knot.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
