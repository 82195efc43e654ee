"""`python -m ddl_torch` is `ddl`."""

import sys

from ddl_torch.cli.main import main

sys.exit(main())
