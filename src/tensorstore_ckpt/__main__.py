"""`python -m tensorstore_ckpt` is the `tsckpt` command."""

from .cli.main import main

if __name__ == "__main__":
    main()
