"""The order of the suite, for `make test`, where each worker takes the next whole file."""

import pytest

FOLDERS = ("e2e", "conformance", "integration", "unit")
LONGEST = ("conformance", "install", "notebooks")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # Long files go first, so that short ones fill the gap at the end. A worker starts Chromium once for all of e2e.
    def place(item):
        folder = item.path.parent.name
        return (
            FOLDERS.index(folder) if folder in FOLDERS else len(FOLDERS),
            [folder == "e2e" and word not in item.path.name for word in LONGEST],
        )

    items.sort(key=place)
