"""`python -m tf_optim` is the `tf-optim` command."""

import sys

from tf_optim._tools.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
