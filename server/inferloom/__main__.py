"""`python -m inferloom` is the `inferloom` command."""

from inferloom.cli import main

main()
