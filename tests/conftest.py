import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """Kernels go to a folder of the test run's own, except beside real networks, which are kept in the user's."""
    if request.config.option.markexpr != "models":
        os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
