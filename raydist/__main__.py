"""Runs the `raydist` command as `python -m raydist`."""

import sys

from raydist.cli import main

sys.exit(main())
