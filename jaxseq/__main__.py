"""`python -m jaxseq` is the `jaxseq` command."""

from jaxseq.train.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
