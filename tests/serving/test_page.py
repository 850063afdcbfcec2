"""The page at /, in real Chromium."""

import base64
import functools
import http.server
import json
import os
import shutil
import subprocess
import threading

import pytest

import support
from support import speech
from support.browser import chromium
from support.decoders import tiny_llama
from support.fragile import fragile
from support.projects import project, two_colours
from support.servers import deployment, eventually, serving

pytestmark = pytest.mark.live

KEY = "open sesame"
MARKUP = "<img src=x onerror=document.title='run'> it's $(touch run)"
DROP = """
const [target, name, content] = arguments;
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0))], name));
target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
"""


@pytest.fixture(scope="module")
def server(configs, tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("page"))
    (folder / "endless").mkdir()
    endless = tiny_llama(folder / "endless", max_position_embeddings=2**17)
    models = [
        fragile(folder),
        folder / "brightness.yaml",
        deployment(folder, "chat", model=endless, options={"ignore_eos": True}),
        deployment(folder, "speech", model=speech.WHISPER),
        *(configs[name] for name in ("colours", "words", "double")),
    ]
    with serving(*models, "--api-key", KEY, log=[]) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        self.url = url

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self[selector].get_property("textContent")

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(*keys).perform()

    def open(self, model):
        self.browser.get("about:blank")
        self.browser.get(f"{self.url}/#{model}")
        self["#panel form"]

    def result(self):
        return json.loads(self.text("#result details pre"))

    def run_curl(self, folder):
        environment = os.environ | {"ULTRA_INFER_API_KEY": KEY, "no_proxy": "127.0.0.1"}
        command = ["sh", "-c", self.text("#curl")]
        return json.loads(subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True).stdout)


@pytest.fixture
def page(browser, server):
    """The page, once its key has been typed. No script may fail, and no request may be blocked."""
    page = Page(browser, server.url)
    browser.get(server.url)
    browser.execute_script("sessionStorage.setItem('ultra-infer-key', arguments[0])", KEY)
    yield page
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
    assert browser.title == "ultra-infer"


def test_by_keyboard_alone_one_gives_the_key_and_gets_an_answer(page, tmp_path):
    from selenium.webdriver import Keys

    page.browser.execute_script("sessionStorage.clear()")
    page.browser.refresh()
    eventually(page["#key"].is_displayed)
    page.press("wrong", Keys.ENTER)
    eventually(lambda: "not this server's key" in page.text("#error"))
    page.press(*[Keys.BACKSPACE] * 5, KEY, Keys.ENTER)
    eventually(lambda: page["#text"] and page.browser.switch_to.active_element == page["#model"])

    page.press(Keys.TAB, Keys.END, " ", MARKUP, Keys.TAB, Keys.ENTER, Keys.TAB, "5", Keys.ENTER)
    result = page.result()
    assert (result["text"], result["version"]) == (f"fine {MARKUP}", 5)
    assert page.run_curl(tmp_path) == result and KEY not in page.text("#curl") and not list(tmp_path.iterdir())

    eventually(lambda: page.text("#time").endswith("s"))
    facts = [page.text(f"#{fact}") for fact in ("device", "precision", "verdict")]
    assert facts == ["cpu", "fp32", "agreed"] and page.text("#backend") in support.ENGINES


def test_a_dropped_picture_is_drawn_and_its_name_stays_text(page, server, cat, tmp_path):
    name = f"-{MARKUP}.jpg"
    shutil.copy(cat, tmp_path / name)
    page.open("colours")
    page.browser.execute_script(DROP, page[".drop"], name, base64.b64encode(cat.read_bytes()).decode())
    eventually(lambda: page["#result img"].get_property("naturalWidth") == 451)
    assert page.text("#file-name") == name
    expected = server.http.post("/v1/models/colours/predict", content=cat.read_bytes()).json()
    assert page.run_curl(tmp_path) == expected and not (tmp_path / "run").exists()


def test_a_plugin_gets_a_form_and_its_errors_are_shown(page, tmp_path):
    two_colours("blue", "blue").save(tmp_path / "blue.png")
    two_colours("blue", "blue", (15, 15)).save(tmp_path / "odd.png")
    page.open("brightness")
    page["#file"].send_keys(str(tmp_path / "odd.png"))
    eventually(lambda: "fifteen is too odd" in page.text("#error"))
    page["#file"].send_keys(str(tmp_path / "blue.png"))
    assert page.result()["colour"] == "blue" and page.text("#error") == ""


def test_a_recording_gets_its_waveform_and_its_words(page):
    page.open("speech")
    page["#file"].send_keys(str(speech.short_file()))
    assert "young man" in page.text(".segments")
    has_ink = "return arguments[0].getContext('2d').getImageData(0, 0, 1200, 160).data.some(Boolean)"
    eventually(lambda: page.browser.execute_script(has_ink, page["canvas"]))


def test_embeddings_and_bare_models_have_forms_too(page, tmp_path):
    for model, words in (("words", "384 dimensions"), ("double", "y: FP32 [1, 2]")):
        page.open(model)
        page["#run"].click()
        assert page.run_curl(tmp_path) == page.result() and words in page.text("#result")


def test_a_chat_streams_and_stop_frees_the_model(page, server):
    from selenium.webdriver import Keys

    page.open("chat")
    page["#message"].send_keys(MARKUP, Keys.ENTER)
    eventually(lambda: len(page.text(".assistant")) > 20)
    assert page.text(".user") == MARKUP and server.metric("requests_running", model="chat") == 1
    page["#stop"].click()
    eventually(lambda: server.metric("requests_running", model="chat") == 0 and page.text("#status") == "Stopped.")

    page.press("Go on", Keys.ENTER)
    eventually(lambda: "Go on" in page.text("#curl"))
    assert '"role":"assistant"' in page.text("#curl")
    page.press(Keys.ESCAPE)
    eventually(page["#send"].is_enabled)


@pytest.mark.parametrize("model", ["colours", "chat", "double"])
def test_nothing_is_wider_than_a_narrow_screen(page, cat, model):
    metrics = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        page.open(model)
        if model == "colours":
            page["#file"].send_keys(str(cat))
            page["#result img"]
        assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 320
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_another_sites_page_cannot_drive_the_server_unless_it_is_allowed(browser, configs, tmp_path):
    site = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=site.serve_forever, daemon=True).start()
    friend, stranger = (f"http://{name}.example:{site.server_port}" for name in ("friend", "stranger"))
    post = "return fetch(arguments[0], {method: 'POST', body: arguments[1], mode: arguments[2]}).then((r) => r.status)"
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]})

    with site, serving(configs["double"], "--cors", friend) as server:
        url = f"{server.url}/v2/models/double/infer"
        browser.get(stranger)
        browser.execute_script(post, url, body, "no-cors")
        assert server.metric("requests_total", route="infer") == 0
        browser.get(friend)
        assert browser.execute_script(post, url, body, "cors") == 200
        site.shutdown()
