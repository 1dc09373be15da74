"""Helm passes a misspelt field, so these look at what it renders."""

import base64
import json
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from tests.support.deployment import DEPLOY, config_of, output, tool

CHART, CLUSTER = DEPLOY / "helm/fabwatch", ("--values", DEPLOY / "helm/gpu-cluster.yaml")
CLAIMS = ["resourceclaims", "resourceclaimtemplates"]


def template(*flags):
    return [tool("helm"), "template", "t", CHART, "--namespace=ops", "--values=-", *flags]


def render(*flags, **values):
    """By kind, with the agent's config apart."""
    found = {}
    for each in filter(
        None, yaml.safe_load_all(output(*template(*flags), input=json.dumps(values)))
    ):
        kind = "AgentConfig" if "agent.toml" in each.get("data", ()) else each["kind"]
        assert kind not in found
        found[kind] = each
    return found


def pod_of(workload):
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container


def volume_at(workload, path):
    pod, container = pod_of(workload)
    claims = [x["metadata"] | x["spec"] for x in workload["spec"].get("volumeClaimTemplates", ())]
    (name,) = (x["name"] for x in container["volumeMounts"] if Path(x["mountPath"]) == Path(path))
    return next(each for each in (*pod["volumes"], *claims) if each["name"] == name)


def selects(selector, thing):
    return selector.items() <= thing["metadata"]["labels"].items()


@pytest.mark.parametrize("flags", [(), CLUSTER], ids=["default", "cluster"])
def test_lint(flags):
    output(tool("helm"), "lint", "--strict", CHART, *flags)


def test_by_default_it_is_one_daemon_with_its_config_state_and_token():
    made = render()
    assert made.keys() == {"ConfigMap", "Secret", "Service", "ServiceAccount", "StatefulSet"}
    daemon, config = made["StatefulSet"], config_of(made["ConfigMap"]["data"]["fabwatch.toml"])
    pod, container = pod_of(daemon)
    assert container["image"] == f"fabwatch:{version('fabwatch')}"
    settings = volume_at(daemon, Path(container["args"][-1]).parent)
    assert settings["configMap"]["name"] == made["ConfigMap"]["metadata"]["name"]
    assert volume_at(daemon, config.state_dir)["resources"]["requests"]["storage"] == "12Gi"
    assert config.history.budget < 12 * 2**30
    token = config.access.token_file
    assert (
        volume_at(daemon, token.parent)["secret"]["secretName"]
        == made["Secret"]["metadata"]["name"]
    )
    assert len(base64.b64decode(made["Secret"]["data"][token.name])) == 32
    assert container["ports"] == [{"name": "http", "containerPort": config.listen.port}]
    probes = [container[f"{x}Probe"]["httpGet"] for x in ("startup", "liveness", "readiness")]
    assert probes == [{"path": x, "port": "http"} for x in ("/healthz", "/healthz", "/readyz")]
    assert pod["automountServiceAccountToken"] is False


def test_an_agent_has_a_state_folder_and_can_be_given_the_journal():
    agents = render(*CLUSTER)["DaemonSet"]
    assert volume_at(agents, Path("/var/lib/fabwatch")) == {"name": "state", "emptyDir": {}}
    assert "securityContext" not in pod_of(agents)[0]
    values = "agent.journalGroup=999,agent.state.hostPath.path=/var/lib/fabwatch-agent"
    agents = render(*CLUSTER, "--set", values)["DaemonSet"]
    assert volume_at(agents, Path("/var/lib/fabwatch")).keys() == {"name", "hostPath"}
    assert pod_of(agents)[0]["securityContext"] == {"supplementalGroups": [999]}
    for path in ("/var/log/journal", "/run/log/journal", "/etc/machine-id"):
        assert volume_at(agents, Path(path))["hostPath"]["path"] == path


def test_a_cluster_has_agents_permissions_and_a_service_monitor():
    made = render(*CLUSTER)
    daemon, agents, service = made["StatefulSet"], made["DaemonSet"], made["Service"]
    config = config_of(made["ConfigMap"]["data"]["fabwatch.toml"])
    agent = config_of(made["AgentConfig"]["data"]["agent.toml"])
    assert agent.fabric == config.fabric
    assert agent.agent.url == config.collector[0].url
    assert agent.collector == ()
    settings = volume_at(agents, Path(pod_of(agents)[1]["args"][-1]).parent)
    assert settings["configMap"]["name"] == made["AgentConfig"]["metadata"]["name"]
    assert pod_of(agents)[0]["hostNetwork"] is True
    for workload in (daemon, agents):
        template, sandbox = workload["spec"]["template"], pod_of(workload)[1]["securityContext"]
        assert selects(workload["spec"]["selector"]["matchLabels"], template)
        assert selects(service["spec"]["selector"], template) == (workload is daemon)
        assert sandbox["runAsNonRoot"] is True
        assert sandbox["capabilities"] == {"drop": ["ALL"]}
    monitor = made["ServiceMonitor"]["spec"]
    assert selects(monitor["selector"]["matchLabels"], service)
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    pod, role, binding = pod_of(daemon)[0], made["ClusterRole"], made["ClusterRoleBinding"]
    assert [x["resources"] for x in role["rules"]] == [["nodes", "pods"], CLAIMS]
    assert all(each["verbs"] == ["list", "watch"] for each in role["rules"])
    assert binding["roleRef"]["name"] == role["metadata"]["name"]
    account = {"kind": "ServiceAccount", "name": pod["serviceAccountName"], "namespace": "ops"}
    assert binding["subjects"] == [account]
    assert pod["automountServiceAccountToken"] is True


def test_pods_can_be_listed_only_in_the_namespaces_that_are_watched():
    made = render(config={"scheduler": [{"type": "kubernetes", "namespaces": ["train"]}]})
    assert [x["resources"] for x in made["ClusterRole"]["rules"]] == [["nodes"]]
    assert [x["resources"] for x in made["Role"]["rules"]] == [["pods"], CLAIMS]
    assert {made[x]["metadata"]["namespace"] for x in ("Role", "RoleBinding")} == {"train"}


def test_only_an_actuator_for_this_cluster_gets_the_right_to_cordon():
    here, far = {"type": "kubernetes"}, {"type": "kubernetes", "kubeconfig": "other"}
    made = render(config={"actuator": [here]})
    rules = {x["resources"][0]: x["verbs"] for x in made["ClusterRole"]["rules"]}
    assert rules == {"nodes": ["get", "list", "patch"], "nodes/status": ["patch"]}
    assert pod_of(made["StatefulSet"])[0]["automountServiceAccountToken"] is True
    for config in (
        {"actuator": [{"type": "slurm"}]},
        {"actuator": [far]},
        {"actuator": [here], "scheduler": [far]},
    ):
        assert "ClusterRole" not in render(config=config)


def test_settings_and_files_arrive_unchanged_and_restart_the_daemon():
    given = {
        "fabric": 'east "1"\n',
        "interval": 5,
        "access": {"open_reads": True},
        "history": {"budget": 2_000_000_000},
        "collector": [{"type": "infiniband", "port": 2}],
        "rules": {"ber_drift": {"floor": 1e-14}},
    }
    files = {"cabling.csv": "  a,b\r\n{{ c }}: d\n"}
    made = render(config=given, files=files, tokenSecret="mine")
    config = config_of(made["ConfigMap"]["data"].pop("fabwatch.toml"))
    assert config.fabric == given["fabric"]
    assert config.interval == 5
    assert config.collector[0].port == 2
    assert config.history.budget == 2e9
    assert config.rules.ber_drift.floor == 1e-14
    assert config.access.open_reads
    assert made["ConfigMap"]["data"] == files
    assert "Secret" not in made
    assert volume_at(made["StatefulSet"], "/run/fabwatch")["secret"]["secretName"] == "mine"
    before, after = (x["StatefulSet"]["spec"]["template"]["metadata"] for x in (render(), made))
    assert before["annotations"] != after["annotations"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("agent.enabled=true", "agent.config.agent.url"),
        ("config.access.protect_metrics=true", "config.access.protect_metrics"),
    ],
)
def test_what_could_not_work_is_refused(setting, named):
    done = subprocess.run(template("--set", setting), input="", capture_output=True, text=True)
    assert done.returncode
    assert named in done.stderr
