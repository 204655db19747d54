import sys

from univ_ray.cli import main

sys.exit(main())
