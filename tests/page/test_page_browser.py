from pathlib import Path

import pytest
from chromium import open_chromium
from playwright.sync_api import expect

from knot import Knot
from knot.page.entries import create_page_entry
from knot.page.rendering import write_page
from knot.records import parse_record
from knot.scoring import score_records

pytestmark = pytest.mark.slow

MARKUP = "</script><!--<script><img src=x onerror=\"document.title='x'\"> &amp; {{ 1 }}"
QUOTES = [
    "Tents 🏕️ can be returned within 30 days of delivery.",
    "Within 30 days of delivery, tents can be returned.",
    "Refunds are paid by bank transfer.",
    "Exchanges require the original receipt.",
]
UNITS = [
    {
        "id": MARKUP,
        "source": "javascript:alert(1)",
        "text": f"{'😀 Welcome to 𝒜 shop. ' * 30}\n\n{QUOTES[0]}\n\n{MARKUP}",  # noqa: RUF001
    },
    *QUOTES[1:],
    f"Fog is common in Orrin. {'x' * 200}",
]
SENTENCES = [
    "Tents 🎉🎉 can be returned within 30 days of delivery [1].",
    "Refunds are paid by bank transfer and exchanges require the original receipt [5].",
    "Every buyer also receives a free lobster dinner in Paris.",
]
RECORD = {
    "question": f"What is the policy? {MARKUP}",
    "units": UNITS,
    "response": " ".join(SENTENCES),
    "history": [{"role": "user", "content": MARKUP}],
}
HEBREW = "אפשר להחזיר את האוהל לחנות בתוך שלושים יום מיום קבלת המשלוח בבית הלקוח."


@pytest.fixture(scope="module")
def model():
    return Knot.load()


@pytest.fixture(scope="module")
def result(model):
    return model.attribute_response(**RECORD)


@pytest.fixture(scope="module")
def browser_page():
    with open_chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def open_page(browser_page):
    """Open HTML or page entries as a file, and fail on any error or request that it causes."""
    path, problems = Path("page.html").resolve(), []

    def record_request(request):
        if request.url.partition("#")[0] != path.as_uri():
            problems.append(request.url)

    def record_problem(problem):
        if "outside the document's <head>" not in str(problem):  # A pasted page's policy.
            problems.append(problem)

    def open_file(content, width=1280):
        if isinstance(content, str):
            path.write_text(content, "utf-8")
        else:
            write_page(path, content, f"{MARKUP} \udcff")  # An undecodable file name.
        browser_page.set_viewport_size({"width": width, "height": 800})
        browser_page.goto(path.as_uri())
        return browser_page

    listeners = {"request": record_request, "pageerror": record_problem, "console": record_problem}
    for event, listener in listeners.items():
        browser_page.on(event, listener)
    yield open_file
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert problems == []


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_selected_sentence_shows_quotes_at_code_point_offsets(open_page, result):
    page = open_page(result.to_html())
    assert get_texts(page, ".response") == [RECORD["response"]]
    assert get_texts(page, ".statement") == SENTENCES
    assert get_texts(page, ".unsupported[aria-pressed=true]") == SENTENCES[2:]
    assert get_texts(page, ".reason") == [result.statements[2].reason]
    page.get_by_role("button", name="Tents").click()
    assert sorted(get_texts(page, "[aria-label^=Alternatives] mark")) == QUOTES[:2]
    page.get_by_role("button", name="Show the whole passage").click()
    assert get_texts(page, "[data-index='0'] p") == [UNITS[0]["source"], UNITS[0]["text"]]
    page.get_by_text("1 earlier turn").click()
    expect(page.locator("dd")).to_have_text(MARKUP)
    assert page.title().startswith("Knot") and page.locator("img, a").count() == 0
    page.get_by_role("button", name="Refunds").click()
    assert sorted(get_texts(page, "[aria-label^='Needed jointly'] mark")) == sorted(QUOTES[2:])
    assert get_texts(page, ".marker") == ["[5]"]
    assert "points at passage 4" in page.get_by_role("status").inner_text()


def test_keyboard_selects_sentences_and_all_passages(open_page, result):
    page = open_page(result.to_html())
    for key, expected in [
        ("Tab Tab Enter", 0),
        ("ArrowDown", 1),
        ("End", 2),
        ("Shift+Tab Space", 1),
    ]:
        for name in key.split():
            page.keyboard.press(name)
        assert get_texts(page, "[aria-pressed=true]:focus-visible") == [SENTENCES[expected]]
    page.keyboard.press("Escape")
    kept = page.locator(".passage", has_not_text="can be dropped").all()
    assert (
        sorted(int(card.get_attribute("data-index")) for card in kept)
        == result.explain().sufficient
    )
    assert page.locator(".passage").count() == len(UNITS) > len(kept)


def test_overlapping_spans_are_all_selectable(open_page, model):
    page = open_page(model.attribute_response(**RECORD, spans=[(9, 52), (0, 24)]).to_html())
    assert get_texts(page, ".response") == [RECORD["response"]]
    assert get_texts(page, ".statement") == [SENTENCES[0][:24], SENTENCES[0][9:52]]


def test_page_of_1000_records_sorts_searches_and_renders_on_demand(open_page, result):
    entry = create_page_entry(result)
    *supported, unsupported = entry["statements"]
    entries = [
        entry
        | {"id": f"r{n}.", "statements": [*supported, unsupported | {"support": 0.1 - n / 1e4}]}
        for n in range(1000)
    ]
    entries[0]["statements"] = supported
    page = open_page(entries)
    expect(page.locator("tbody tr").nth(9)).to_be_in_viewport(ratio=1)
    assert page.locator("tbody tr").count() == 50 and page.locator(".passage").count() == 0
    page.locator("tbody a").first.press("Enter")
    expect(page.locator("[aria-pressed=true]")).to_be_focused()
    assert page.url.endswith("#record-1000-sentence-3")
    assert get_texts(page, ".labels bdi") == ["r999."]
    page.go_back()
    expect(page.locator("tbody a").first).to_be_focused()
    page.locator("select").select_option("With unsupported sentences")
    assert page.locator("[role=option]").count() == 999
    page.keyboard.press("/")
    page.keyboard.insert_text("R77 bank")
    assert page.locator("[role=option]").count() == 11
    for key in ("Tab", "Tab", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert get_texts(page, "[aria-selected=true] bdi, .labels bdi") == ["r770."] * 2
    assert get_texts(page, ":focus") == SENTENCES[2:]


def test_narrow_page_shows_incomplete_records(open_page, model, monkeypatch):
    monkeypatch.setattr("knot.features.claim_words.MAX_RESPONSE_WORDS", 20)
    cases = {
        "no response": {"units": UNITS[-1:]},
        "no passages": {"units": [], "response": SENTENCES[2]},
        "past the word limit": {"units": UNITS[-1:], "response": RECORD["response"]},
    }
    records = [parse_record({"question": "Why?"} | fields) for fields in cases.values()]
    page = open_page(list(map(create_page_entry, score_records(model, records))), width=360)
    for index, text in enumerate(cases):
        page.locator("[role=option]").nth(index).click()
        expect(page.locator(".record")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert "no records" in open_page([]).inner_text("main")


def test_right_to_left_text_sets_direction_and_reverses_arrow_keys(open_page, result):
    entry = create_page_entry(result) | {"response": HEBREW * 4}
    entry["units"] = [unit | {"text": HEBREW * 12} for unit in entry["units"]]
    page = open_page([entry])
    page.locator(".statement").first.press("ArrowLeft")
    assert page.get_by_role("status").text_content().startswith("Sentence 2 of 3")
    assert page.locator(".response:dir(rtl), mark:dir(rtl)").count() == 3


def test_notebook_outputs_are_isolated_and_fall_back_without_frames(open_page, result):
    page = open_page(f"<meta charset=utf-8><h1>Notebook</h1>{result._repr_html_() * 2}")
    first, second = page.frames[1:]
    first.locator(".statement").first.click()
    assert [get_texts(frame, "[aria-pressed=true]") for frame in (first, second)] == [
        SENTENCES[:1],
        SENTENCES[2:],
    ]
    expect(page.locator("h1")).to_have_css("font-size", "32px")
    quote = page.locator("q", has_text=QUOTES[0]).first
    expect(quote).to_be_hidden()
    page.evaluate("document.querySelector('iframe').remove()")
    expect(quote).to_be_visible()


def test_page_pasted_into_another_document_shows_static_content_only(open_page, result):
    page = open_page("<meta charset=utf-8><h1>Notebook</h1><div id=cell></div>")
    paste = "(cell, html) => cell.append(document.createRange().createContextualFragment(html))"
    page.locator("#cell").evaluate(paste, result.to_html())
    expect(page.locator("q", has_text=QUOTES[0])).to_be_visible()
    expect(page.locator("h1")).to_have_css("font-size", "32px")
