"""Real Chromium, which can reach only this machine."""

import contextlib
import shutil

FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,900",
]


@contextlib.contextmanager
def chromium():
    """Any name that ends in .example is the loopback address, so that a test can play another site."""
    from selenium import webdriver

    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser and driver, "install the packages chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in FLAGS:
        options.add_argument(flag)
    # With the driver's path given, Selenium starts no manager of its own, which would go online.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        running.implicitly_wait(30)
        yield running
