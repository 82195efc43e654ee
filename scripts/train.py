"""The same as `ddl train`."""

import sys

from ddl_torch.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
