import pytest

import pplci
from tests.support.special_names import DATA, MARKUP, TEX


@pytest.fixture(scope="package")
def comparison():
    return pplci.compare(DATA, MARKUP, TEX)
