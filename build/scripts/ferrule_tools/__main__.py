import sys

from ferrule_tools.cli import main

sys.exit(main())
