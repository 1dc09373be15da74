"""The dashboards and rules, in a real Prometheus that scrapes the demo as three daemons.

Two are a pair on the fabric `demo`, and the third watches `other`.
"""

import json
import math
import re
import subprocess
import time
from contextlib import ExitStack
from functools import wraps
from urllib.parse import urlencode

import pytest

from tests.support.deployment import DASHBOARDS, RULES, panels, queries
from tests.support.processes import Daemon, free_port, get, need, until

WINDOWS = {"__range": "5m", "__interval": "6s", "__rate_interval": "1m", "fabric": "demo"}


class Prometheus:
    def __init__(self, url):
        self._url = url

    def ask(self, route, **parameters):
        status, body = get(f"{self._url}/api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, f"{body}\n{parameters}"
        return json.loads(body)["data"]

    def rows(self, expression, **variables):
        found = self.ask("query", query=filled(expression, variables))["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def values(self, target, **variables):
        """As Grafana would ask."""
        if target["instant"]:
            return [value for _, value in self.rows(target["expr"], **variables)]
        span = {"start": time.time() - 3, "end": time.time(), "step": 3}
        found = self.ask("query_range", query=filled(target["expr"], variables), **span)["result"]
        return [float(value) for each in found for _, value in each["values"]]

    def options(self, name, **variables):
        listed = DASHBOARDS["fabwatch-link"]["templating"]["list"]
        variable = next(each for each in listed if each["name"] == name)
        query = re.fullmatch(r"query_result\((.*)\)", variable["query"])[1]
        lines = (f'{{{name}="{x[name]}"}} 1 1' for x, _ in self.rows(query, **variables) if x)
        return [re.search(variable["regex"].strip("/"), line)[1] for line in lines]

    def link(self, node, port):
        chosen = {"node": node, "port": port}
        return chosen | {x: self.options(x, **chosen)[0] for x in ("far_node", "far_port")}


def filled(expression, variables):
    return re.sub(r"\$(\w+)", lambda name: (WINDOWS | variables)[name[1]], expression)


def config(address):
    def job(name, *relabellings):
        targets = [{"targets": [address], "labels": {"instance": name}}]
        return {"job_name": name, "static_configs": targets, "metric_relabel_configs": relabellings}

    def without(ports):
        """It saves time, and leaves every metric."""
        labels = ["__name__", "node"]
        return {"source_labels": labels, "regex": f"fabwatch_port_.*;({ports})", "action": "drop"}

    most, few = without("spine0.*"), without("(node|leaf|spine0).*|spine1[1-9]")
    other = {"source_labels": ["fabric"], "regex": "demo"}
    other |= {"target_label": "fabric", "replacement": "other"}
    return {
        "global": {"scrape_interval": "3s", "evaluation_interval": "2s"},
        "rule_files": [f"{RULES}/*.yml"],
        "scrape_configs": [job("first", most), job("second", few), job("third", few, other)],
    }


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """They start side by side, since each takes seconds."""
    program, folder = need("prometheus", "prometheus"), tmp_path_factory.mktemp("stack")
    address = f"127.0.0.1:{free_port()}"
    argv = [program, "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with ExitStack() as stack:
        demo = Daemon(folder, "demo", "--speed", "10")
        stack.callback(demo.stop)
        target = demo.until(lambda: re.search(r"http://([\d.:]+)", demo.log), "an address")[1]
        (folder / "prometheus.yml").write_text(json.dumps(config(target)))
        argv.append(f"--web.listen-address={address}")
        log = folder / "prometheus.log"
        errors = stack.enter_context(log.open("w"))
        process = stack.enter_context(subprocess.Popen(argv, cwd=folder, stderr=errors))
        stack.callback(process.kill)
        stack.enter_context(demo)
        until(lambda: get(f"http://{address}/-/ready")[0] == 200, "Prometheus", log.read_text)
        server, ready = Prometheus(f"http://{address}"), time.time()
        scraped = f"timestamp(fabwatch_links) > {ready + 3}"
        until(lambda: len(server.rows(scraped)) == 3, "two scrapes of each")
        yield demo, server


@pytest.fixture(scope="module")
def demo(both):
    return both[0]


@pytest.fixture(scope="module")
def prometheus(both):
    return both[1]


@pytest.fixture(scope="module")
def flapping(demo):
    """The host's link, since Prometheus drops some spines' ports."""
    flaps = (each for each in demo.api("incidents") if each["kind"] == "flap")
    return next(each for each in flaps if each["ports"][0]["node"].startswith("node"))


def targets(title):
    overview = panels(DASHBOARDS["fabwatch-overview"])
    return [x["expr"] for panel in overview if panel["title"] == title for x in panel["targets"]]


def once_scraped(test):
    """On a busy machine a scrape may time out, which takes its series away until the next."""

    @wraps(test)
    def waiting(**fixtures):
        failures = []

        def passes():
            try:
                test(**fixtures)
            except (AssertionError, LookupError, ValueError) as failure:
                failures.append(failure)
                return False
            return True

        until(passes, "Prometheus to agree", lambda: repr(failures[-1]))

    return waiting


@pytest.fixture(scope="module")
def link(prometheus, flapping):
    """The dashboards' variables for the link that flaps."""
    end = flapping["ports"][0]
    until(lambda: prometheus.options("far_port", node=end["node"], port=end["port"]), "its far end")
    return prometheus.link(end["node"], end["port"])


def test_every_query_returns_data(prometheus, link):
    waiting = queries()

    def has_data(target):
        return any(map(math.isfinite, prometheus.values(target, **link)))

    def all_answer():  # A rate needs two samples.
        waiting[:] = [(name, target) for name, target in waiting if not has_data(target)]
        return not waiting

    until(all_answer, "data", lambda: str(waiting))


@once_scraped
def test_a_fabric_shows_nothing_of_another(prometheus, link):
    found = ((name, prometheus.rows(x["expr"], fabric="third", **link)) for name, x in queries())
    shown = {name for name, rows in found if any(value for _, value in rows)}
    assert shown == {"fabwatch-overview: Every fabric"}


@once_scraped
def test_a_pair_counts_once(prometheus, demo):
    def number(title):
        ((_, value),) = prometheus.rows(*targets(title))
        return value

    incidents = [each for each in demo.api("incidents") if each["severity"] != "info"]
    assert number("Critical") + number("Warnings") == len(incidents)
    assert number("GPUs at risk") == json.loads(get(f"{demo.url}/api/v1/impact")[1])["gpus_at_risk"]
    for column in targets("Incidents, costliest first"):
        keys = [labels["key"] for labels, _ in prometheus.rows(column)]
        assert sorted(keys) == sorted(each["key"] for each in incidents)
    daemons = prometheus.rows(targets("Every fabric")[-1])
    assert {labels["fabric"]: count for labels, count in daemons} == {"demo": 2, "other": 1}


@once_scraped
def test_either_end_of_a_link_leads_to_the_other(prometheus, flapping):
    host, leaf = ([end["node"], end["port"]] for end in flapping["ports"])
    for near, far in ((host, leaf), (leaf, host)):
        assert near[0] in prometheus.options("node")
        assert near[1] in prometheus.options("port", node=near[0])
        assert list(prometheus.link(*near).values()) == near + far


@once_scraped
def test_the_rules_raise_each_incident_once_with_its_link_and_action(prometheus, demo, flapping):
    firing = (x for x in prometheus.ask("alerts")["alerts"] if x["state"] == "firing")
    alerts = {
        x["labels"]["key"]: x["annotations"] for x in firing if x["labels"]["fabric"] == "demo"
    }
    assert alerts.keys() == {x["key"] for x in demo.api("incidents") if x["severity"] != "info"}
    ends = " ↔ ".join(f"{end['node']}:{end['port']}" for end in flapping["ports"])
    assert alerts[flapping["key"]]["summary"] == f"flap on demo: {ends}"
    assert alerts[flapping["key"]]["action"] == flapping["action"]
    rules = [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    assert all(prometheus.rows(rule["name"]) for rule in rules if rule["type"] == "recording")
