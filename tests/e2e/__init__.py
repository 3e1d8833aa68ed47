"""End-to-end tests: the site in a real browser, the notebooks, and installs from outside the checkout."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.cells", f"{__name__}.every_notebook", f"{__name__}.notebook_values")
