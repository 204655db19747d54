"""The same as `univ-ray namrank`, as a script for `ray job submit`."""

import sys

from univ_ray.cli import main

if __name__ == "__main__":
    sys.exit(main(["namrank", *sys.argv[1:]]))
