"""`python -m smdebug_lite`, the same as `smdebug-lite`."""

import sys

from smdebug_lite.cli import main

if __name__ == "__main__":
    sys.exit(main())
