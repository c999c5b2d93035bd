"""Take the README's screenshot of the page, or time the page in Chromium.

python benchmarks/html_page.py --screenshot docs/example.png
python benchmarks/html_page.py --time logs.jsonl
"""

import argparse
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Page, sync_playwright

from knot import Knot
from knot.datasets.files import read_records
from knot.page.entries import create_page_entry
from knot.page.rendering import write_page

# Model-written. The second sentence has a wrong marker, and the last one a changed number.
EXAMPLE = {
    "question": "Can I return a tent that I have already used?",
    "units": [
        {
            "id": "returns-01",
            "source": "help/returns.md",
            "text": "We want you to like your gear. Used tents can be returned within 30 days of "
            "delivery if they are clean and dry. Sale items are final.",
        },
        {
            "id": "shipping-04",
            "source": "help/shipping.md",
            "text": "Orders placed before noon leave our warehouse on the same day.",
        },
        {
            "id": "returns-02",
            "source": "help/returns.md",
            "text": "Start a return from your account page. We email you a prepaid shipping label.",
        },
        {
            "id": "refunds-01",
            "source": "help/refunds.md",
            "text": "Every return is inspected on arrival. Refunds reach your original payment "
            "method within 10 business days. Gift cards are refunded as store credit.",
        },
        {
            "id": "care-07",
            "source": "guides/care.md",
            "text": "Store a sleeping bag loosely, away from sunlight.",
        },
        {
            "id": "faq-12",
            "source": "help/faq.md",
            "text": "Can I send back a tent after a trip? Yes, used tents that are clean and dry "
            "can be returned within 30 days of delivery.",
        },
    ],
    "response": "Used tents can be returned within 30 days of delivery, as long as they are clean "
    "and dry [1]. Start the return from your account page to get a prepaid shipping label [2]. "
    "The refund will reach your original payment method within 3 business days [4].",
}
RECORD_COUNT, PASSAGE_COUNT, DISTINCT_RECORD_COUNT = 1000, 10, 20
_ACTION_SCRIPT = """([action, n]) => {
  const list = document.querySelector("[role=listbox]"), search = document.querySelector("input");
  if (action === "record") list.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowDown" }));
  if (action === "sentence") document.querySelector(".statement")?.click();
  if (action === "search") {
    search.value = ["the", "what is", ""][n % 3];
    search.dispatchEvent(new Event("input"));
  }
}"""


@contextmanager
def open_browser_page(width: int, height: int, scale: float = 1) -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        viewport = {"width": width, "height": height}
        yield browser.new_page(viewport=viewport, device_scale_factor=scale)


def save_screenshot(path: Path) -> None:
    html = Knot.load().attribute_response(**EXAMPLE).to_html()
    with open_browser_page(1080, 465, scale=1.25) as page:
        page.set_content(html)
        page.locator(".statement").first.click()
        page.mouse.move(0, 0)
        page.screenshot(path=path)


def create_timing_page(records_path: Path, page_path: Path) -> None:
    """Write a page that repeats the first records of `records_path`, padded with others' units."""
    records = [record for _, record in islice(read_records(records_path), DISTINCT_RECORD_COUNT)]
    distractors = cycle([*record.passages for record in reversed(records)])
    padded = [
        record.replace(
            units=[*record.passages, *islice(distractors, PASSAGE_COUNT)][:PASSAGE_COUNT]
        )
        for record in records
    ]
    entries = map(create_page_entry, Knot.load().attribute_responses(padded))
    write_page(page_path, islice(cycle(entries), RECORD_COUNT), records_path.name)


def print_timings(page_path: Path) -> None:
    """Print the CPU time of the page's main thread, which other processes do not inflate."""
    megabytes = page_path.stat().st_size / 1e6
    print(f"{RECORD_COUNT} records of {PASSAGE_COUNT} passages: {megabytes:.1f} MB")
    with open_browser_page(1440, 900) as page:
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")

        def get_milliseconds() -> float:
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            metrics = session.send("Performance.getMetrics")["metrics"]
            return 1000 * next(each["value"] for each in metrics if each["name"] == "ThreadTime")

        start = time.perf_counter()
        page.goto(page_path.as_uri())
        print(f"load: {get_milliseconds():.0f} ms; {time.perf_counter() - start:.2f} s elapsed")
        for action in ("record", "sentence", "search"):
            totals = [get_milliseconds()]
            for repetition in range(15):
                page.evaluate(_ACTION_SCRIPT, [action, repetition])
                totals.append(get_milliseconds())
            times = np.diff(totals)
            print(f"{action}: median {np.median(times):.0f} ms, maximum {times.max():.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    actions = parser.add_mutually_exclusive_group(required=True)
    actions.add_argument("--screenshot", type=Path, metavar="PNG")
    actions.add_argument("--time", type=Path, metavar="RECORDS")
    options = parser.parse_args()
    if options.screenshot:
        save_screenshot(options.screenshot)
        return
    with TemporaryDirectory() as directory:
        create_timing_page(options.time, page_path := Path(directory, "page.html"))
        print_timings(page_path)


if __name__ == "__main__":
    main()
