"""The pages in real Chromium."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.interop.machine import tool
from tests.running import Service
from tests.service.rig import OTHER_ZONE, PROJECT, node_name
from tpu_discovery_service.emulator.server import Emulator

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)  # only ends a test that has already failed
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=QUIET)


@pytest.fixture
def emulator():
    with Emulator() as running:
        running.cloud.create(node_name("train"), accelerator_type="v4-32", labels={"team": "speech"})
        running.cloud.create(node_name("tune"), accelerator_type="v4-8")
        running.cloud.create(node_name("eval", OTHER_ZONE), accelerator_type="v4-16", state="STOPPED")
        yield running


@pytest.fixture
def serve(emulator):
    def run(*flags, **options):
        source = "--project", PROJECT, "--api-endpoint", emulator.url, "--refresh", 0.2
        service = stack.enter_context(Service(*source, *flags, **options))
        service.await_ready()
        return service

    with ExitStack() as stack:
        yield run


@pytest.fixture
def service(serve):
    return serve()


@pytest.fixture
def visit(browser):
    """Open a page. The test fails on a script error, a policy violation or a request to another origin."""
    faults = []

    def run(service, path="/", **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        host = service.url.removeprefix("http://")
        page.on("request", lambda sent: sent.url.split("/")[2].endswith(host) or faults.append(sent.url))
        page.goto(service.url + path)
        return page

    with ExitStack() as stack:
        yield run
    assert faults == []


def names(page):
    return page.locator("#tpus tbody th > a")


def row(page, name):
    return page.locator("#tpus tr", has=page.get_by_role("link", name=name, exact=True))


@pytest.mark.parametrize("script", [True, False])
def test_search_filter_and_sort(visit, service, script):
    page = visit(service, java_script_enabled=script)
    page.get_by_role("link", name="Chips", exact=True).click()
    expect(names(page)).to_have_text(["tune", "eval", "train"])
    page.get_by_role("combobox", name="Status").select_option("ready")
    page.get_by_role("button", name="Filter").click()
    expect(names(page)).to_have_text(["tune", "train"])
    page.get_by_role("searchbox").fill("speech")
    page.keyboard.press("Enter")
    expect(names(page)).to_have_text(["train"])
    page.get_by_role("link", name="Clear").click()
    expect(names(page)).to_have_text(["tune", "eval", "train"])


def test_a_preemption_shows_by_itself_and_disturbs_no_typing(visit, service, emulator):
    page = visit(service, viewport={"width": 1280, "height": 350})
    page.get_by_role("combobox", name="Type").select_option("v4-32")
    page.get_by_role("searchbox").press_sequentially("trn")
    page.keyboard.press("ArrowLeft")
    page.evaluate("scrollTo(0, 150)")
    emulator.cloud.create(node_name("added"), accelerator_type="v2-8")
    emulator.cloud.preempt(node_name("train"))
    expect(row(page, "train")).to_contain_text("gone")
    expect(page.locator("#changes")).to_contain_text("train preempted")
    assert page.evaluate("scrollY") == 150
    page.keyboard.type("ai")
    expect(page.get_by_role("searchbox")).to_have_value("train")
    expect(page.get_by_role("combobox", name="Type")).to_have_value("v4-32")


def test_an_unchanged_page_is_not_sent_again(visit, service):
    page = visit(service)
    with page.expect_response(lambda response: response.status == 304) as polled:
        expect(page.locator("#scopes")).to_contain_text("s old")
    assert polled.value.url == f"{service.url}/"


def test_the_keyboard_reaches_a_tpu_and_copies_a_command(visit, service, emulator):
    def tab_to(target):
        for _ in range(40):
            if not target.evaluate("element => element === document.activeElement"):
                page.keyboard.press("Tab")
        expect(target).to_be_focused()

    page = visit(service, permissions=["clipboard-read", "clipboard-write"])
    train = row(page, "train").get_by_role("link")
    tab_to(train)
    emulator.cloud.create(node_name("added"))
    expect(names(page)).to_have_count(4)
    expect(train).to_be_focused()  # though its row has moved
    page.keyboard.press("Enter")
    expect(page.get_by_role("img", name="4 of 4 hosts")).to_be_visible()
    expect(page.locator("#commands")).to_contain_text(f"export TPU_DISCOVERY_URL='{service.url}'")
    button = page.get_by_role("button", name="List the endpoints")
    tab_to(button)
    page.keyboard.press("Enter")
    expect(button).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()").split()
    assert (copied[:2], copied[-1]) == (["tpu-discovery", "endpoints"], "train")


def test_an_open_tpu_page_follows_it_through_deletion_and_recreation(visit, service, emulator):
    page = visit(service, "/fleet/train")
    emulator.cloud.delete(node_name("train"))
    expect(page.locator("#why")).to_contain_text("No TPU named 'train'")
    expect(page.locator("main")).not_to_contain_text("192.0.2.")
    emulator.cloud.create(node_name("train"), addresses=["192.0.2.77"])
    expect(page.locator("#workers")).to_contain_text("192.0.2.77")
    expect(page.locator("#commands")).to_contain_text(service.url)


def test_the_stale_banner_comes_and_goes(visit, service, emulator):
    page = visit(service)
    emulator.cloud.fail()
    expect(page.locator("#trouble")).to_contain_text("Stale")
    expect(page.locator("#trouble")).to_contain_text("s old")
    expect(names(page)).to_have_count(3)
    emulator.cloud.heal()
    expect(page.locator("#trouble")).to_be_empty()


def test_the_page_says_when_it_loses_the_service(visit, serve):
    service = serve()
    page = visit(service)
    expect(page.locator("#pulse")).to_have_text("online")
    service.stop()
    expect(page.get_by_text("Lost contact with the service")).to_be_visible()
    expect(names(page)).to_have_count(3)
    serve(bind=service.url.removeprefix("http://"))
    expect(page.locator("#lost")).to_be_hidden()


@pytest.fixture
def guarded(serve, tmp_path):
    (tmp_path / "tokens").write_text("example-token\n")
    return serve("--token-file", tmp_path / "tokens")


def test_a_token_given_as_the_password_serves_the_polls_too(visit, guarded, emulator, tmp_path):
    page = visit(guarded, http_credentials={"username": "anyone", "password": "example-token"})
    emulator.cloud.preempt(node_name("train"))
    expect(row(page, "train")).to_contain_text("gone")
    (tmp_path / "tokens").write_text("another-token\n")
    expect(page.locator("#lost")).to_contain_text("reload to sign in")


def test_a_token_in_the_address_bar_serves_the_polls_too(visit, guarded, emulator):
    page = visit(guarded, "/healthz")
    page.goto(guarded.url.replace("//", "//anyone:example-token@"))
    emulator.cloud.preempt(node_name("train"))
    expect(row(page, "train")).to_contain_text("gone")
    names(page).last.click()
    expect(page.locator("#commands")).to_contain_text(f"'{guarded.url}'")


@pytest.mark.parametrize("path", ["/", "/fleet/tune"])
def test_a_label_with_markup_stays_text(visit, service, emulator, path):
    page = visit(service, path)
    emulator.cloud.update(node_name("tune"), labels={"note": MARKUP})
    for _ in ("as patched in", "as loaded"):
        expect(page.get_by_text(f"note={MARKUP}")).to_be_visible()
        expect(page.locator("main img")).to_have_count(0)
        page.reload()


@pytest.mark.parametrize("width", [320, 390, 768])
def test_nothing_scrolls_sideways_on_a_small_screen(visit, serve, emulator, width):
    long = "x" * 63
    emulator.cloud.create(
        node_name(long), accelerator_type="v5litepod-256", workers=2304, labels={long: long}
    )
    emulator.cloud.update(node_name("tune"), health="UNHEALTHY_MAINTENANCE")
    service = serve()
    page = visit(service, viewport={"width": width, "height": 700})
    for path in ("/", f"/fleet/{long}?page=9", "/fleet/eval", f"/fleet/{long}y", "/reference"):
        page.goto(service.url + path)
        expect(page.locator("#pulse")).to_have_text("" if path == "/reference" else "online")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path


def test_dark_mode_follows_the_system(visit, service):
    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return sum(
            page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/g).map(Number)")
        )

    page = visit(service)
    assert brightness("dark") < 100 < 600 < brightness("light")
