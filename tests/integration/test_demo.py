"""The demo, as a person and a real Prometheus see it."""

import gzip
import json
import re
import subprocess
import urllib.parse
import urllib.request

import pytest

from tests.support.processes import Daemon, fabwatch, free_port, get, need, samples_of, until

KINDS = ["ber_drift", "congestion", "flap", "flap"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("demo"), "demo") as daemon:
        yield daemon


def test_the_terminal_shows_four_faults_with_their_gpus_and_cost(demo):
    assert demo.log.startswith(f"fabwatch demo: {demo.url}")
    shown = re.findall(r"^(?:CRITICAL|WARNING) (\w+) .*\n.* ↔ .*\n +Cost: +(.*)", demo.log, re.M)
    assert sorted(kind for kind, _ in shown) == KINDS
    for kind, cost in shown:
        state = "at risk" if kind == "ber_drift" else r"losing \d"
        assert re.match(rf"\d+ GPUs of [\w-]+ {state}.* GPU-hours lost", cost)


def test_status_shows_the_same(demo):
    text = fabwatch("status", "--url", demo.url).stdout
    assert "4 unresolved incidents on 2,040 links" in text
    assert "Source emulator: up" in text
    answer = json.loads(fabwatch("status", "--url", demo.url, "--json").stdout)
    assert sorted(each["kind"] for each in answer["incidents"]) == KINDS
    costs = [each["impact"]["gpus_lost"]["expected"] for each in answer["incidents"]]
    assert costs == sorted(costs, reverse=True)


def test_the_lists_are_paged_and_filtered(demo):
    page = json.loads(get(f"{demo.url}/api/v1/links?limit=100&offset=1900")[1])
    assert len(page["links"]) == 100
    assert page["total"] == 2040
    assert page["next_offset"] == 2000
    latest, *past = demo.api("incidents", "state=resolved")
    assert (latest["kind"], latest["severity"]) == ("node_down", "info")
    assert all("emulated past" in each["cause"] for each in past)
    assert sum(job["gpus"] for job in demo.api("jobs")) == 960
    assert get(f"{demo.url}/healthz") == (200, "ok\n")
    assert "static/app.js" in get(demo.url)[1]


def test_its_past_has_a_bad_batch_and_its_live_faults_count_too(demo):
    text = fabwatch("fleet", "--url", demo.url, "--by", "vendor").stdout
    assert re.findall("WORSE +(.*)", text) == ["batch AX-400G-OPTICAL made 2024-03"]
    lately = json.loads(fabwatch("fleet", "--url", demo.url, "--since", "2h", "--json").stdout)
    assert (lately["all"]["links"], lately["all"]["failures"]) == (2040, 3)
    assert lately["all"]["link_hours"] == pytest.approx(2 * 2040, rel=0.01)
    wrong = fabwatch("fleet", "--url", demo.url, "--by", "colour")
    assert wrong.returncode == 2
    assert "by must be one of batch, part" in wrong.stderr


def test_its_model_is_shown_and_agrees_with_each_links_readings(demo):
    answer = json.loads(fabwatch("risk", "--url", demo.url, "--json").stdout)
    assert answer["method"] == "model"
    hours = [each["gpu_hours_at_risk"] for each in answer["links"]]
    assert len(hours) >= 5
    assert hours == sorted(hours, reverse=True)
    for each in answer["links"]:
        query = urllib.parse.urlencode({"name": each["link"]})
        link = json.loads(get(f"{demo.url}/api/v1/link?{query}")[1])
        assert all(x["resolved_at"] for x in link["incidents"])
        assert not re.search("went down|retrained|FEC", " ".join(each["reasons"]))
        assert link["incidents"] or "fail" not in " ".join(each["reasons"])
    assert answer["links"][0]["at"]["serial"] in fabwatch("risk", "--url", demo.url).stdout
    sheet = fabwatch("risk", "--url", demo.url, "--csv", "-").stdout
    assert len(sheet.splitlines()) == 1 + len(hours)


@pytest.mark.parametrize("query", ["state=shut", "limit=0", "limit=x", "offset=-1", "limit=99999"])
def test_a_bad_query_is_explained(demo, query):
    status, body = get(f"{demo.url}/api/v1/incidents?{query}")
    assert status == 400
    assert query.partition("=")[0] in json.loads(body)["error"]


def test_metrics_are_zipped_on_request(demo):
    request = urllib.request.Request(f"{demo.url}/metrics", headers={"Accept-Encoding": "gzip"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        text = gzip.decompress(reply.read()).decode()
    assert len(samples_of(text, "fabwatch_link_info")) == 2040


def test_promtool_accepts_the_metrics(demo):
    argv = [need("promtool", "prometheus"), "check", "metrics"]
    done = subprocess.run(argv, input=demo.metrics(), capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout + done.stderr == ""


def test_prometheus_scrapes_it(demo, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    targets = [{"targets": [demo.url.removeprefix("http://")]}]
    scrape = {"job_name": "fabwatch", "scrape_interval": "3s", "static_configs": targets}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    argv = [need("prometheus", "prometheus"), "--config.file=prometheus.yml"]
    argv += ["--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def query(expression):
        status, body = get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
        return json.loads(body)["data"]["result"] if status == 200 else []

    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            incidents = until(lambda: query("fabwatch_incident_info"), "a scrape")
            assert sorted(each["metric"]["kind"] for each in incidents) == KINDS
            assert query("count(fabwatch_port_tx_bytes_total)")[0]["value"][1] == "4080"
            assert float(query("fabwatch_gpu_lost_seconds_total")[0]["value"][1]) > 0
            assert query('fabwatch_workload_gpus{workload="llm-pretrain"}')[0]["value"][1] == "512"
        finally:
            prometheus.kill()
