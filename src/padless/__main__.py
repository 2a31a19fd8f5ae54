import sys

from padless.cli.main import main

sys.exit(main())
