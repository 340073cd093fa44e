"""The operator's page, in Chromium."""

import base64
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from runtime import read_scan
from tests.dicom_series import series_of
from tests.processes import need
from tests.service.harness import FREE_PORTS, Archive, Service, eventually, free_port, send
from tests.service.studies import SCAN, TOO_LARGE

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
    "--disable-component-update --disable-dev-shm-usage --no-proxy-server --window-size=1400,1000"
)
MARKUP = "<img src=x onerror=alert(1)><b>"
DROP = """
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(arguments[0]), (letter) => letter.charCodeAt(0))], "scan"));
    document.querySelector("#drop").dispatchEvent(new DragEvent("drop", {dataTransfer: files, bubbles: true}));
"""


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def ask(self, selector, fact):
        return self.browser.execute_script(
            "return document.querySelector(arguments[0])?.[arguments[1]]", selector, fact
        )

    def wait_for(self, selector, text):
        eventually(lambda: text in (self.ask(selector, "innerText") or ""), seconds=60)

    def press(self, text):
        self.browser.find_element(By.XPATH, f"//button[normalize-space() = '{text}']").click()

    def sign_in(self, token):
        self.find("#token").send_keys(token)
        self.press("Sign in")


@pytest.fixture
def page(tmp_path):
    need(shutil.which("chromium") and shutil.which("chromedriver"), "Debian's chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    own = f"--user-data-dir={tmp_path / 'browser'}", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in (*FLAGS.split(), *as_root, *own):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path / "downloads")})
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver, Selenium neither downloads one nor reports home.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield Page(browser)


def test_an_operators_day(page, model, scan_file, tmp_path):
    port = free_port()
    options = *FREE_PORTS, "--model", model, "--send-to", f"PACS@127.0.0.1:{port}"
    with Service(tmp_path, *options, show_patients=True, environment={"SLABSEG_TOKEN": "chosen"}) as service:
        page.browser.get(service.url)
        page.sign_in("wrong")
        page.wait_for("#notice", "not the token")
        assert not page.find("main").is_displayed()
        page.sign_in("chosen")
        page.wait_for("#health", "Taking work")

        send(service.port, series_of(SCAN, PatientName=MARKUP, SeriesDescription=MARKUP))
        page.wait_for("#jobs", "retrying")
        page.find("#jobs tr").click()
        page.wait_for("#details", "no connection")
        assert page.ask("#details h2", "innerText").startswith(f"{MARKUP}, MRN-77120, CT series 2, {MARKUP}")
        assert not page.browser.find_elements(By.CSS_SELECTOR, "main b, img[src=x]")
        page.press("Cancel")
        page.wait_for("#details", "It was cancelled")
        with Archive(port) as archive:
            page.press("Retry")
            page.wait_for("#details", "Finished")
        assert len(archive.stored) == 3

        page.find("#file").send_keys(str(scan_file(TOO_LARGE)))
        page.wait_for("#details", "withheld")
        page.wait_for("#details", service.jobs()[-1]["reasons"][0]["message"])

        page.browser.execute_script(DROP, base64.b64encode(scan_file().read_bytes()).decode())
        page.wait_for("#details", f"bright: {(SCAN.voxels > 50).sum() * SCAN.voxel_ml:.1f} ml")
        eventually(lambda: page.ask("#details img", "naturalWidth"))
        page.browser.save_screenshot(tmp_path / "page.png")
        page.press("↓ mask")
        eventually((mask := tmp_path / "downloads/mask.nii.gz").exists)
        assert (read_scan(mask).voxels == (SCAN.voxels > 50)).all()

        loaded = page.browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
        assert loaded and all(address.startswith(f"{service.url}/") for address in loaded)
        assert not page.browser.get_cookies()
        assert not [entry for entry in page.browser.get_log("browser") if "401" not in entry["message"]]
        assert "frame-ancestors 'none'" in service.http.get("/").headers["Content-Security-Policy"]
    page.wait_for("#health", "does not answer")
    page.press("Sign out")
    assert "MRN-77120" not in page.browser.page_source
