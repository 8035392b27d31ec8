"""From made-up results."""

import random
import re
from html.parser import HTMLParser

import pytest

from tests.helpers.fakes.scripted_server import made_up_report, setup_of
from vllm_kimi_plugin.cli import compare
from vllm_kimi_plugin.tools.compare import plots
from vllm_kimi_plugin.tools.compare.page import render_page
from vllm_kimi_plugin.tools.compare.record import SavedResults
from vllm_kimi_plugin.tools.compare.report import make_report
from vllm_kimi_plugin.tools.compare.statistics import recovery, saturation
from vllm_kimi_plugin.tools.compare.tables import make_tables, skipped_line
from vllm_kimi_plugin.tools.compare.verdict import verdict_of

SLOW, FAST = {1: 50.0, 16: 400.0, 256: 950.0, 1000: 1000.0}, {1: 40.0, 16: 500.0, 256: 1200.0, 1000: 1500.0}
MARKUP = '</pre></title></style><script>alert("x")</script><img src=x> {{ 7 * 7 }} &amp;'


@pytest.mark.parametrize(
    ("throughputs", "users"), [(SLOW, 256), (FAST, None), ({1: 5.0}, None), ({1: 1.0, 4: 9.0, 16: 2.0}, 4)]
)
def test_saturation(throughputs, users):
    assert saturation(throughputs) == users


@pytest.mark.parametrize(
    ("questions", "both", "lost", "gained"), [(1319, 0.93, 0.02, 0.015), (200, 0.5, 0.15, 0.05), (100, 0.8, 0.06, 0.06)]
)
def test_the_interval_holds_the_true_recovery_95_times_in_100(questions, both, lost, gained):
    generator, truth, held = random.Random(0), (both + gained) / (both + lost), 0
    for _ in range(1000):
        pairs = generator.choices(
            [(1, 1), (1, 0), (0, 1), (0, 0)], [both, lost, gained, 1 - both - lost - gained], k=questions
        )
        _, (low, high) = recovery(*zip(*pairs, strict=True))
        held += low <= truth <= high
    assert 930 <= held <= 980


def test_few_equal_answers_prove_little():
    ratio, (low, high) = recovery([1] * 6 + [0] * 2, [1] * 6 + [0] * 2)
    assert low < 0.75 < ratio == 1 < high
    assert recovery([0, 0], [1, 0]) is None
    assert recovery([1, 1], [0, 0])[1][0] == 0


def test_gains_and_losses_are_both_said(tmp_path):
    report = made_up_report(tmp_path, (SLOW, FAST), ([1] * 100, [0] * 20 + [1] * 80))
    said = " ".join(report["findings"] + report["warnings"])
    assert "on sums is 80.0%" in said
    assert "less accurate on sums" in said
    assert "The plugin failed 3 of" in said
    assert "Tool calls that parse: the plugin gets 1 wrong" in said
    load, capacity, accuracy, *_ = make_tables(report)
    assert [row[:4] for row in load.rows[-2:]] == [
        ("1,000", "baseline", "", "1,000"),
        ("1,000", "plugin", "1.50", "1,500"),
    ]
    assert len(set(load.headings)) == len(load.headings)
    assert capacity.rows[-1][1:] == ("256", "not below 1,000")
    assert accuracy.rows[0][:5] == ("sums", "100", "100.0%", "80.0%", "-20.0%")
    assert [example["plugin"]["right"] for example in report["accuracy"][0]["examples"]] == [False] * 10


def scaled(factor, **others):
    return {users: tokens * others.get(f"at_{users}", factor) for users, tokens in SLOW.items() if users < 1000}


@pytest.mark.parametrize(
    ("plugin", "outcome", "words"),
    [
        (scaled(2), "faster", "2.00 times the baseline's, at 256 users of text; accuracy is the same"),
        (scaled(2), "faster", "takes 50% fewer GPUs (8 with it do the work of 16 without)"),
        (scaled(0.8), "slower", "takes 25% more GPUs (8 with it do the work of 6.4 without)"),
        (scaled(1.03), "cannot tell", "no GPUs are saved"),
        (scaled(0.951), "cannot tell", "no GPUs are saved"),
        (scaled(1.051), "faster", "5% fewer GPUs"),
        ({1: 100.0, 16: 600.0}, "cannot tell", "the baseline peaks at 256 users of text, where the plugin failed"),
        ({1: 100.0, 16: 800.0}, "cannot tell", "It is 2.00 times as fast at every load that both sides served"),
        # Requests fail at 1,000 users.
        (scaled(1) | {1000: 3000.0}, "cannot tell", "the plugin peaks at 1,000 users"),
        (scaled(1, at_1=1.4), "mixed", "to 1.40 times at 1 user of text"),
        ({}, "cannot tell", "the plugin's server did not run; accuracy was not compared"),
    ],
)
def test_the_verdict_comes_first(tmp_path, capsys, plugin, outcome, words):
    report = made_up_report(
        tmp_path, (scaled(1) | ({1000: 900.0} if 1000 in plugin else {}), plugin), ([1] * 100, [1] * 99 + [0])
    )
    verdict = report["verdict"]
    assert verdict["outcome"] == outcome
    assert words in f"{verdict['sentence']} {verdict['detail']}"
    peaks = re.findall("peak throughput is (.*?) times", " ".join(report["findings"]))
    assert peaks == ([f"{verdict['speed_up']:.2f}"] if verdict["speed_up"] else [])
    compare._print(report)
    assert verdict["sentence"] in " ".join(capsys.readouterr().out.splitlines()[:6])
    texts = [text for text in Page(render_page(report).partition("</h1>")[2]).texts if text.strip()]
    assert texts[:2] == ["Measured on 2026-01-02, on made up.", verdict["sentence"]]


def test_the_verdict_gives_a_loss_of_accuracy_with_its_interval_and_counts_each_sides_gpus(tmp_path):
    report = made_up_report(tmp_path, (scaled(1), scaled(2)), ([1] * 100, [0] * 20 + [1] * 80), workers=(4, 8))
    low, high = report["verdict"]["accuracy"]["interval"]
    assert low < -0.2 < high < 0
    assert (
        f"FALLS (-20.0% right answers on sums, 95% interval {low:+.1%} to {high:+.1%})" in report["verdict"]["sentence"]
    )
    assert report["verdict"]["gpus_saved"] == 0
    assert 'class="verdict loss"' in render_page(report)
    assert skipped_line(report) == "Skipped: images (no images)."
    assert render_page(report).count("no images") == 1


def test_the_findings_name_the_worst_load(tmp_path):
    report = made_up_report(tmp_path, (scaled(1), scaled(1.5, at_1=0.8)), ([1], [1]))
    assert report["findings"][0].endswith("is 1.50 times the baseline's. It does worst at 1 user: 0.80 times.")


def test_a_win_with_agents_does_not_hide_failures_with_text(tmp_path):
    report = made_up_report(tmp_path, (scaled(1), scaled(2)), ([1], [1]))
    for side in ("baseline", "plugin"):
        report[side]["agents"] = report[side]["text"]
    report["plugin"]["text"] = [row | {"failed": 4} for row in report["plugin"]["text"]]
    assert verdict_of(report)["outcome"] == "cannot tell"
    assert "at 256 users of text, where the plugin failed requests" in verdict_of(report)["sentence"]


def test_chance_is_not_called_a_loss(tmp_path):
    report = made_up_report(tmp_path, (SLOW, FAST), ([1] * 100, [1] * 99 + [0]))
    assert "less accurate" not in " ".join(report["warnings"])


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= set(dict(attributes))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("throughputs", [(SLOW, FAST), ({}, FAST), (SLOW, {}), ({4: 9.0}, {4: 9.0})])
def test_the_page_stands_alone_and_keeps_output_as_text(tmp_path, throughputs):
    report = made_up_report(tmp_path, throughputs, ([1, 0], [0, 1]), MARKUP + "\ud800")
    page = Page(render_page(report).encode().decode())
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.texts.count(MARKUP + "?") >= 3
    assert page.tags.count("circle") == 3 * sum(map(len, throughputs))
    assert report["complete"] == all(throughputs)


@pytest.mark.parametrize("values", [(0.0, 0.0), (0.0, 3.0), (7.0, 7.0), (0.02, 90_000.0), (10.0, 1000.0), (3.0, 50.0)])
def test_points_lie_in_the_frame_and_larger_ones_higher(values):
    first, second = plots.make_plot("", {"side": dict(zip((1, 1000), values, strict=True))}).lines["side"]
    assert plots.LEFT < first[0] < second[0] < plots.RIGHT
    assert plots.TOP <= second[1] <= first[1] <= plots.BOTTOM
    assert (second[1] < first[1]) == (values[1] > values[0])


@pytest.mark.parametrize("falls_back", [0, 1])
def test_the_cache_and_a_fallback_are_said(tmp_path, falls_back):
    record = SavedResults.open(tmp_path / "results.json", setup_of())
    for side, tokens, value in (("baseline", 1000, 0), ("plugin", 1500, falls_back)):
        record.save(side, "server", {"kv_cache_tokens": tokens, "gauges": {"fallback": [{"value": value}]}})
    report = make_report(record, [])
    assert "The plugin's KV cache holds 1.50 times the baseline's tokens." in report["findings"]
    assert report["warnings"] == ["The plugin fell back from a better choice of kernel."] * falls_back


@pytest.mark.parametrize("active", [0, 1])
def test_a_plugin_that_stepped_aside_is_a_warning(tmp_path, active):
    record = SavedResults.open(tmp_path / "results.json", setup_of())
    record.save("plugin", "server", {"gauges": {"active": [{"value": 1}, {"value": active}]}})
    assert make_report(record, [])["warnings"] == ["In the plugin's server the plugin stepped aside."] * (not active)
