"""The container and the Compose stack, as far as they go with no container engine."""

import json
import re
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from fabwatch.config.schema import load_config
from fabwatch.emulator.emulator import Emulator
from fabwatch.emulator.scenario import load_scenario
from fabwatch.engine.engine import Engine
from fabwatch.model.snapshot import Inputs
from tests.support.deployment import DEPLOY, ROOT, RULES, config_of, output, tool
from tests.support.processes import need

STACK = DEPLOY / "compose"
DAEMON = STACK / "fabwatch/fabwatch.toml"


@pytest.fixture(scope="module")
def services():
    argv = [tool("docker-compose"), "--file", STACK / "compose.yml", "config", "--format", "json"]
    return json.loads(output(*argv))["services"]


def mounted(service, inside):
    """The file that a path in a container is."""
    for volume in service["volumes"]:
        if volume["type"] == "bind" and Path(inside).is_relative_to(volume["target"]):
            return Path(volume["source"]) / Path(inside).relative_to(volume["target"])
    raise AssertionError(f"nothing is mounted at {inside}")


@pytest.mark.parametrize("path", [DEPLOY / "fabwatch.toml", DEPLOY / "agent.toml", DAEMON])
def test_an_example_config_loads_with_and_without_what_it_suggests(path):
    plain = load_config(path)
    suggested = config_of(re.sub(r"^# (\[\[|\w+ = )", r"\1", path.read_text(), flags=re.M))
    assert plain.collector or plain.agent
    assert (suggested.collector, suggested.agent) != (plain.collector, plain.agent)


def test_the_stack_has_its_files_and_listens_only_on_loopback(services):
    assert services.keys() == {"fabwatch", "prometheus", "alertmanager", "grafana", "mosquitto"}
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(x["source"]).exists() for x in service["volumes"] if x["type"] == "bind")
    daemon = services["fabwatch"]
    assert mounted(daemon, daemon["command"][-1]) == DAEMON
    assert (Path(daemon["build"]["context"]) / daemon["build"]["dockerfile"]).is_file()


def test_the_services_find_each_other(services):
    def provisioned(kind):
        inside = f"/etc/grafana/provisioning/{kind}/fabwatch.yml"
        return yaml.safe_load(mounted(services["grafana"], inside).read_text())

    prometheus = yaml.safe_load((STACK / "prometheus.yml").read_text())
    jobs = [*prometheus["scrape_configs"], *prometheus["alerting"]["alertmanagers"]]
    called = {target for job in jobs for target in job["static_configs"][0]["targets"]}
    urls = (provisioned("datasources")["datasources"][0]["url"], load_config(DAEMON).notify[0].url)
    called |= {urlsplit(url).netloc for url in urls}
    serving = {f"{name}:{each['ports'][0]['target']}" for name, each in services.items()}
    assert called == serving - {"grafana:3000"}
    rules = mounted(services["prometheus"], f"/etc/prometheus/{prometheus['rule_files'][0]}")
    assert rules == RULES / "*.yml"
    boards = provisioned("dashboards")["providers"][0]["options"]["path"]
    assert mounted(services["grafana"], boards) == DEPLOY / "grafana/dashboards"


def test_prometheus_and_alertmanager_accept_their_configs(tmp_path):
    shutil.copy(STACK / "prometheus.yml", tmp_path)
    (tmp_path / "fabwatch").symlink_to(RULES)
    said = output(need("promtool", "prometheus"), "check", "config", tmp_path / "prometheus.yml")
    assert "3 rule files found" in said
    output(need("amtool", "prometheus-alertmanager"), "check-config", STACK / "alertmanager.yml")


def test_the_stack_has_incidents_to_show_within_five_minutes():
    config = load_config(DAEMON)
    emulator = Emulator(load_scenario(config.collector[0].scenario), 0, 0)
    engine = Engine(config.rules, config.interval)
    for now in range(0, 300, round(config.interval)):
        snapshot, _ = engine.step(now, [emulator.sample(now)], Inputs())
    assert {x.kind for x in snapshot.incidents if x.severity != "info"} == {"degraded", "flap"}


def test_the_files_that_the_image_copies_are_enough_to_build_from(tmp_path):
    for line in re.findall(r"^COPY ([^-].*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.M):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, tmp_path / name
            )
    output(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=tmp_path)
    assert list(tmp_path.glob("dist/fabwatch-*.whl"))
