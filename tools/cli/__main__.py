"""The entry point of `python -m fetaltrack.tools.cli`."""

from . import main

main()
