"""Tells what a machine cannot do from what inferloom gets wrong."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def or_skip(failure):
    """A program that is missing or fails in the block skips the test, so the block must use nothing of inferloom's."""
    try:
        yield
    except subprocess.CalledProcessError as error:
        last_words = (error.stderr or error.stdout or str(error)).splitlines()[-2:]
        pytest.skip(f"{failure}: {' '.join(last_words)}")
    except (FileNotFoundError, SystemExit) as error:
        pytest.skip(f"{failure}: {error}")
