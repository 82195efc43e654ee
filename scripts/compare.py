"""The same as `ddl compare`."""

import sys

from ddl_torch.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
