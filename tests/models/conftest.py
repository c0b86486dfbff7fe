import pytest


def pytest_collection_modifyitems(items):
    # Whichever test first needs a network downloads it, and may install PyTorch to export it.
    for item in items:
        if item.get_closest_marker("models"):
            item.add_marker(pytest.mark.timeout(1800))
