"""The HTML report, rendered in Chromium."""

from pathlib import Path

import pytest
lazy from playwright.sync_api import sync_playwright

from agentloop import AttemptEnded, AttemptStarted, Compacted, NodeSpec, Usage, fold
from agentloop.cli.report import renderer
from agentloop.cli.report.renderer import render_report
from agentloop.cli.report.steps import Timeline
from agentloop.cli.report.usage_tables import compute_model_usage
from agentloop.testing import Fault, Reply, ScriptedProvider, call, fake_tool
from agentloop.tools import delegate
from tests.cli.sample_runs import (
    INJECTION_PAYLOAD,
    record_incident_run,
    record_journal,
    record_long_run,
    run_in_virtual_time,
)


@pytest.fixture(scope="module")
def incident_journal():
    return run_in_virtual_time(record_incident_run)


@pytest.fixture
def open_report(chromium):
    """A function that opens a journal's report. Teardown asserts no extra request and no error."""
    requests, errors = [], []

    def load_page(entries, **options):
        Path("report.html").write_text(render_report(entries), "utf-8")
        page = browser.new_page(**options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(Path("report.html").absolute().as_uri())
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield load_page
    assert {url.rpartition("/")[2] for url in requests} == {"report.html"}
    assert not [error for error in errors if "Content Security Policy" not in error]


def test_report_shows_termination_totals_timeline_and_spend(open_report, incident_journal):
    page, result = open_report(incident_journal), fold(incident_journal)
    assert page.inner_text("body").startswith("Budget exhausted")
    detail = ["key", "usd", "limit", "0.5", "used", str(result.usage.cost_usd)]
    assert page.inner_text(".detail").split()[:6] == detail
    cache_ratio = result.usage.cache_read_tokens / result.usage.input_tokens
    for expected in (f"{result.usage.total_tokens:,}", f"{cache_ratio:.0%}", "1 resume"):
        assert expected in page.inner_text("#totals")

    def count_entries(entry_type):
        return sum(isinstance(entry, entry_type) for entry in incident_journal)

    assert page.inner_text(".lanes").split()[-3:] == ["lead", "logs", "deploys"]
    assert page.locator(".lane rect.model").count() == count_entries(AttemptStarted)
    assert page.locator(".lane rect.model.error").count() == 1
    assert page.locator(".lane rect.tool").count() == result.usage.tool_calls
    assert page.locator(".context circle").count() == count_entries(Compacted) > 0

    height_script = "path => 100 - path.getBBox().y"
    spent, limit = (
        page.eval_on_selector(f"#spend path.{name}", height_script) for name in ("total", "limit")
    )
    assert spent / limit == pytest.approx(float(result.usage.cost_usd) / 0.5, abs=0.001)

    page.hover(".lane rect.tool.error")
    assert "pay/step9.py" in page.inner_text("#tooltip")
    page.click(".lane rect.tool.error")
    assert "pay/step9.py does not exist" in page.inner_text("details[open]")


def test_report_follows_the_color_scheme_and_does_not_overflow_a_narrow_viewport(
    open_report, incident_journal
):
    colors = {}
    for scheme in ("light", "dark"):
        page = open_report(
            incident_journal, color_scheme=scheme, viewport={"width": 380, "height": 800}
        )
        colors[scheme] = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert colors == {"light": "rgb(247, 247, 245)", "dark": "rgb(19, 21, 24)"}


def test_untrusted_text_is_escaped(open_report):
    name = "</title><img src=x>"
    child = NodeSpec("child", instructions=INJECTION_PAYLOAD)
    tools = [fake_tool("echo", INJECTION_PAYLOAD, RuntimeError(INJECTION_PAYLOAD)), delegate(child)]
    calls = [call("echo", {INJECTION_PAYLOAD: INJECTION_PAYLOAD})] * 2 + [
        call(INJECTION_PAYLOAD),
        call("child", {"task": INJECTION_PAYLOAD}),
    ]
    script = [
        Reply(INJECTION_PAYLOAD, calls, reasoning=INJECTION_PAYLOAD, delay=1),
        INJECTION_PAYLOAD,
        Fault("auth", INJECTION_PAYLOAD, 401),
    ]
    provider, spec = ScriptedProvider(script, name=name), NodeSpec(name, tools=tools)
    page = open_report(
        run_in_virtual_time(lambda: record_journal(provider, spec, INJECTION_PAYLOAD, run_id=name))
    )

    page.hover(".lane rect.model.error")
    assert "<script>window.pwned=1</script>" in page.inner_text("#tooltip")
    assert r"[bold red]loud[/] :smile: {{ 7*7 }} \x1b]0;title\x07" in page.inner_text("#answer")
    assert name in page.title()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert (
        Path("report.html").read_text("utf-8").replace("\n", "").replace("\u2002", "").isprintable()
    )

    page.evaluate("""document.body.append(
        Object.assign(document.createElement("script"), {text: "window.pwned = 1"}))""")
    assert page.evaluate("window.pwned") is None  # the content security policy blocks it


def test_2000_turns_can_be_searched_and_zoomed(open_report):
    page = open_report(run_in_virtual_time(record_long_run, 2000))
    assert page.locator("details.tool").count() == 1999
    page.check("#problems")
    assert page.locator("details:not([hidden])").count() == 1999 // 97
    page.uncheck("#problems")
    page.fill("#search", "PAGE 1998 says")
    assert page.inner_text("output").startswith("1 of 4,0")
    assert "page=1998" in page.inner_text("details:not([hidden])")

    page.fill("#zoom", "6")
    page.locator(".lane rect.tool.info").last.click()
    assert "page 1999 says so" in page.inner_text("details[open]")


def test_usage_table_sums_to_the_run_usage_for_every_journal_prefix(incident_journal):
    for length in range(2, len(incident_journal) + 1):
        entries = incident_journal[:length]
        total = sum((spent for _, spent in compute_model_usage(Timeline(entries))), Usage())
        usage = fold(entries).usage
        assert (total.total_tokens, total.cost_usd) == (usage.total_tokens, usage.cost_usd)
    in_flight_length = next(
        index for index, entry in enumerate(incident_journal) if isinstance(entry, AttemptEnded)
    )
    for length in (2, in_flight_length):
        assert "<h1>Running</h1>" in render_report(incident_journal[:length])


def test_long_texts_are_truncated_to_the_total_character_limit(monkeypatch):
    monkeypatch.setattr(renderer, "MAX_TRANSCRIPT_CHARACTERS", 20_000)
    spec = NodeSpec("reader", tools=[fake_tool("read", "head" + "x" * 30_000 + "tail")])
    provider = ScriptedProvider([call("read"), call("read"), "A short answer."])
    html = render_report(run_in_virtual_time(record_journal, provider, spec, "Read."))
    assert html.count("characters omitted") == html.count("xtail") == 2
    assert 19_000 < html.count("xxxxxxxxxx") * 10 < 20_000
