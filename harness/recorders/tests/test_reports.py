"""The report files, read by a browser and by parsers of XML and Markdown."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny_models
from markdown_it import MarkdownIt
from playwright.sync_api import Browser, FloatRect, Locator, Page, sync_playwright
from program import MODELS, PROGRAM, report
from safetensors.numpy import load_file, save_file

HOSTILE = "</canvas></style>\"'><script>throw 1</script><img src=x>&amp;]]>```|\\|[a](b)@you\x1b\x00\uffff\n# title"


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Cases are saved under the current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def failure(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The page of a planted fault, with its JSON and its saved case beside it."""
    page = tmp_path_factory.mktemp("failure") / "a.html"
    check = ["check", "--backend=cpu", "--steps=9,1", "--inject=rope-adjacent-pairs@2"]
    page.with_suffix(".json").write_text(json.dumps(report(*check, "--html", page, "--save", page.parent)))
    return page


def run(code: int, *arguments: str | Path) -> None:
    done = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stdout + done.stderr


def show(browser: Browser, path: Path, width: int = 1100) -> Page:
    """Opens a page, which must raise no error and ask for nothing."""
    page, events = browser.new_page(viewport={"width": width, "height": 700}, offline=True), list[object]()
    page.on("pageerror", lambda error: events.append(error))
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: events.append(request.url))
    page.goto(path.as_uri())
    page.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    assert events == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    return page


def box(element: Locator) -> FloatRect:
    found = element.bounding_box()
    assert found is not None
    return found


def tab_to_first_map(page: Page) -> None:
    for _ in range(page.locator("a").count() + 1):
        page.keyboard.press("Tab")


def brightness(page: Page, row: int) -> list[int]:
    """Of each pixel along the middle of a row of the first map."""
    script = """row => { const canvas = document.querySelector("canvas");
        return [...canvas.getContext("2d").getImageData(0, 15 * row + 7, canvas.width, 1).data] }"""
    pixels = page.evaluate(script, row)
    return [sum(pixels[at : at + 3]) // 3 for at in range(0, len(pixels), 4)]


@pytest.mark.parametrize("width", [1100, 400])
def test_the_cause_comes_first_and_the_keyboard_reads_the_map(browser: Browser, width: int, failure: Path) -> None:
    page = show(browser, failure, width)
    assert box(page.get_by_text("pairs rotated as"))["y"] < 350
    assert max(brightness(page, 3)[-20:]) < 110 and min(brightness(page, 2)) > 150

    tab_to_first_map(page)
    reading = page.locator("output").first
    assert reading.inner_text().startswith("model.layers.2, ")
    for key in ("End", "ArrowUp"):
        page.keyboard.press(key)
    assert reading.inner_text().startswith("model.layers.1, step 1, position 9: own error ")


def test_one_wrong_token_shows_among_42_layers_and_2048_tokens(browser: Browser, tmp_path: Path, trace: Path) -> None:
    case = tiny_models.CASES["mistral"]
    sizes = tiny_models.sizes(16, 8, 8, 1, 1) | {"num_hidden_layers": 42}
    tiny_models.save("deep", replace(case, settings=case.settings | sizes), tmp_path / "deep")
    run(0, "record", tmp_path / "deep", "--steps=2048", "-o", trace)
    tensors = load_file(trace)
    tensors["0/model.layers.30.mlp.down_proj"][1234] *= 3
    save_file(tensors, trace)
    run(1, "verify", tmp_path / "deep", trace, "--html", tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 2_000_000
    page = show(browser, tmp_path / "a.html")
    row = brightness(page, 31)
    dark = [at / len(row) for at, value in enumerate(row) if value < 110]
    assert dark and all(abs(share - 1234 / 2048) < 0.02 for share in dark)
    tab_to_first_map(page)
    reading = page.locator("output").first
    assert reading.inner_text().startswith("model.layers.30, step 0, position 1234: ")

    # The map is taller than this window, and the reading stays in it.
    page.set_viewport_size({"width": 1100, "height": 300})
    for _ in range(31):
        page.keyboard.press("ArrowUp")
    for shown in (reading, page.locator(".heat li").first):
        assert 0 <= box(shown)["y"] <= 300 - box(shown)["height"]


def test_names_stay_text(browser: Browser, tmp_path: Path) -> None:
    tensors, (trusted, other) = load_file(MODELS / "qwen3/f32.trace.safetensors"), (tmp_path / "<a>", tmp_path / "`b")
    values = tensors["0/model.embed_tokens"]
    save_file(tensors | {f"0/{HOSTILE}": values}, trusted, {"engine": HOSTILE})
    save_file(tensors | {f"0/{HOSTILE}": values * float("nan")}, other, {"engine": HOSTILE})
    html, junit, markdown = (tmp_path / name for name in ("a.html", "a.xml", "a.md"))
    for code, command, first, second in [(0, "verify", MODELS / "qwen3", trusted), (1, "diff", trusted, other)]:
        run(code, command, first, second, "--html", html, "--junit", junit, "--markdown", markdown)
        page = show(browser, html)
        assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
        assert "<script>throw 1</script><img src=x>&amp;" in page.inner_text("main")

        suite = ElementTree.parse(junit).getroot()
        assert len(suite.findall(".//failure")) == int(suite.attrib["failures"]) == code
        assert "&amp;]]>" in "".join(suite.itertext())

        blocks = MarkdownIt("commonmark").enable("table").parse(markdown.read_text(encoding="utf-8"))
        parts = [part for block in blocks for part in block.children or [block]]
        assert {part.type for part in parts if "@you" in part.content} == {"fence", "code_inline"}
        assert sum(part.type == "heading_open" for part in parts) == 1


def test_the_page_draws_the_keys_that_each_query_saw(browser: Browser, tmp_path: Path) -> None:
    run(1, "check", "--backend=cpu", "--steps=9,1", "--inject=attention-sees-next@1", "--html", tmp_path / "a.html")
    figure = show(browser, tmp_path / "a.html").locator("figure.measured").first
    assert "The keys that each query saw" in figure.inner_text()
    # The query at position 0 sees its own key rightly, and key 1 too.
    first, *_ = (figure.locator("canvas").get_attribute("data-cells") or "").split(" ")
    assert first.split(",")[:3] == ["1", "2", ""]
    figure.locator("canvas").focus()
    assert "position 0" in figure.locator("output").inner_text()


def test_a_cell_gives_its_value(browser: Browser, failure: Path) -> None:
    page = show(browser, failure)
    page.locator("canvas").first.focus()
    (shown,) = re.findall(r"own error (\S+),", page.locator("output").first.inner_text())
    layers = json.loads(failure.with_suffix(".json").read_text())["runs"][0]["layers"]
    assert float(shown) == float(f"{layers[3]['own']:.1e}")


def test_the_link_saves_the_case(browser: Browser, failure: Path) -> None:
    page = show(browser, failure)
    with page.expect_download() as saving:
        page.get_by_text("save the case as a file").click()
    assert saving.value.path().read_bytes() == (failure.parent / saving.value.suggested_filename).read_bytes()


def test_the_maps_of_two_runs_share_a_scale(browser: Browser, failure: Path, tmp_path: Path) -> None:
    """The second run is one in bf16, whose errors alone would start the scale at 1e-4."""
    run(0, "check", "--backend=cpu", "--steps=9,1", "--activations=bf16", "--html", tmp_path / "a.html")
    alone = show(browser, tmp_path / "a.html").locator(".legend").first.inner_text()
    (second,) = re.findall(r'(?s)<figure class="heat".*?</figure>', (tmp_path / "a.html").read_text(encoding="utf-8"))
    both = failure.read_text(encoding="utf-8").replace("</main>", f"{second}</main>")
    (tmp_path / "a.html").write_text(both, encoding="utf-8")
    legends = show(browser, tmp_path / "a.html").locator(".legend").all_inner_texts()
    assert legends[0] == legends[-1] != alone


def test_a_narrow_screen_has_each_layers_number_and_legible_values(browser: Browser, failure: Path) -> None:
    page = show(browser, failure, 400)
    assert page.locator(".heat .wrong").evaluate("label => label.scrollWidth <= label.clientWidth")
    assert box(page.locator(".values text").first)["height"] >= 12


def test_the_dark_theme_is_for_screens_and_printed_rows_keep_to_their_labels(browser: Browser, failure: Path) -> None:
    page, paper = show(browser, failure), "getComputedStyle(document.body).backgroundColor"
    page.emulate_media(color_scheme="dark")
    assert all(int(part) < 40 for part in re.findall(r"\d+", page.evaluate(paper)))
    page.emulate_media(media="print")
    assert page.evaluate(paper) == "rgb(255, 255, 255)"
    # Printing lays the page out anew, and no script runs before that is drawn.
    slip = """() => { document.body.style.width = "600px";
        const [labels, map] = ["ol", "canvas"].map(tag => document.querySelector(tag).getBoundingClientRect());
        return [labels.top - map.top, labels.bottom - map.bottom] }"""
    assert page.evaluate(slip) == [0, 0]
