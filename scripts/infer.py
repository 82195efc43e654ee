"""The same as `ddl infer`."""

import sys

from ddl_torch.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["infer", *sys.argv[1:]]))
