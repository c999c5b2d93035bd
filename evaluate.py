"""The same as `knot evaluate`."""

import sys

from knot.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
