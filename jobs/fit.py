"""The `univ-ray` command of this file's name, as a script for `ray job submit`."""

import sys
from pathlib import Path

from univ_ray.cli import main

if __name__ == "__main__":
    sys.exit(main([Path(__file__).stem, *sys.argv[1:]]))
