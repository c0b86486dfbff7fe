import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """Kernels go to a folder of the test run's own, except beside real networks, which are kept in the user's."""
    if folder := os.environ.get("INFERLOOM_TEST_CACHE"):
        # The processes of `make test-gpu` share one, on a host that may lack the library which finds the user's.
        from inferloom.runtime import options

        options.user_cache = lambda: Path(folder)
    elif request.config.option.markexpr != "models":
        os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
