"""Checks that need MiniLM and idle cores, and so are not part of `make test`. Each exits with 1 if it does not hold."""
