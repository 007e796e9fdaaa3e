"""``python -m nativenn`` is the ``nativenn`` program."""

import sys

from nativenn.cli import main

if __name__ == "__main__":
    sys.exit(main())
