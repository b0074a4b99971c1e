"""The report files, read by a browser and by parsers of XML and Markdown."""

import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tiny_models
from markdown_it import MarkdownIt
from playwright.sync_api import Browser, Page, sync_playwright
from program import MODELS, PROGRAM
from safetensors.numpy import load_file, save_file

HOSTILE = "</canvas></style>\"'><script>throw 1</script><img src=x>&amp;]]>```|\\|[a](b)@you\x1b\x00\uffff\n# title"


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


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


def brightness(page: Page, row: int) -> list[int]:
    """Of each pixel along the middle of a row of the first map."""
    script = """row => { const canvas = document.querySelector("canvas");
        return [...canvas.getContext("2d").getImageData(0, 15 * row + 7, canvas.width, 1).data] }"""
    pixels = page.evaluate(script, row)
    return [sum(pixels[at : at + 3]) // 3 for at in range(0, len(pixels), 4)]


@pytest.mark.parametrize("width", [1100, 400])
def test_the_cause_comes_first_and_the_keyboard_reads_the_map(browser: Browser, width: int, tmp_path: Path) -> None:
    run(1, "check", "--backend=cpu", "--steps=9,1", "--inject=rope-adjacent-pairs@2", "--html", tmp_path / "a.html")
    page = show(browser, tmp_path / "a.html", width)
    cause = page.get_by_text("pairs rotated as").bounding_box()
    assert cause is not None and cause["y"] < 350
    assert max(brightness(page, 3)[-20:]) < 110 and min(brightness(page, 2)) > 150

    page.keyboard.press("Tab")
    reading = page.locator("output").first
    assert reading.inner_text().startswith("model.layers.2, ")
    for key in ("End", "ArrowUp"):
        page.keyboard.press(key)
    assert reading.inner_text().startswith("model.layers.1, step 1, position 9: own error about ")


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
    page.keyboard.press("Tab")
    assert page.locator("output").first.inner_text().startswith("model.layers.30, step 0, position 1234: ")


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
