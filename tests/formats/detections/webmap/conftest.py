import pytest

from tests.browser_fixtures import launch_browser, open_page
from tests.formats.detections.webmap.map_page import MapPage


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as instance:
        yield instance


@pytest.fixture
def desktop(browser, tmp_path):
    with open_page(browser, viewport={"width": 1000, "height": 600}) as page:
        yield MapPage(page, tmp_path)


@pytest.fixture
def phone(browser, tmp_path):
    with open_page(browser, viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True) as page:
        yield MapPage(page, tmp_path)
