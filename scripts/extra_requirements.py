"""Print the requirements of the installed nativenn's extras that are named on the command line."""

import sys
from importlib.metadata import requires

for line in requires("nativenn"):
    requirement, _, marker = line.partition(";")
    if any(f'extra == "{extra}"' in marker for extra in sys.argv[1:]):
        print(requirement)
