"""Each mistake gives one clear message and the documented exit status, never a traceback."""

import os
import socket
import sys

import pytest

from fabwatch.collectors.infiniband.discovery import explain
from fabwatch.config.schema import load_config
from fabwatch.util.errors import InputError, SetupError
from tests.support.processes import Daemon, fabwatch, free_port, get

EMULATOR = '[[collector]]\ntype = "emulator"\nfabric = "small"\n'
NOBODY = 65534


def without_tools(folder):
    return os.environ | {"PATH": str(folder)}


def message(done, status):
    """The last line of stderr, which must be the only complaint."""
    assert done.returncode == status, done.stderr
    (complaint,) = (line for line in done.stderr.splitlines() if " INFO " not in line)
    return complaint


def run(tmp_path, config, listen="127.0.0.1:0", **options):
    (tmp_path / "f.toml").write_text(config)
    return fabwatch("run", "--config", tmp_path / "f.toml", "--listen", listen, **options)


def test_a_misspelt_key(tmp_path):
    text = message(run(tmp_path, 'intervall = "5s"'), 2)
    assert text == f"fabwatch: {tmp_path}/f.toml: unknown key 'intervall'; did you mean 'interval'?"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('[[collector]]\ntype = "sysfs"\nrot = "/"', r"'collector\[1\].rot'; did you mean 'root'"),
        (
            '[[collector]]\ntype = "infinband"',
            "unknown type 'infinband'; did you mean 'infiniband'",
        ),
        ('[[collector]]\nroot = "/"', r"'collector\[1\].type' is required"),
        ('[collector]\ntype = "sysfs"', r"written \[\[collector\]\]"),
        ('[[notify]]\ntype = "slack"', r"notify\[1\]: give one of url"),
        ('[[scheduler]]\ntype = "file"\npth = "j"', "did you mean 'path'"),
        ("[rules.flap]\nhalflife = 5", "'rules.flap.halflife'; did you mean 'half_life'"),
        ("[rules.impact]\ncomm_share = {low = 0.9}", "rules.impact.comm_share: a range needs"),
        ('interval = "soon"', 'interval: expected a duration such as "10s"'),
        ("interval = 0", "interval: input should be greater than"),
        ('listen = "10490"', "listen: expected HOST:PORT"),
        ("interval = 10s", "not valid TOML.*line 1"),
    ],
)
def test_bad_config(tmp_path, config, expected):
    (tmp_path / "f.toml").write_text(config)
    with pytest.raises(InputError, match=f"f.toml: .*{expected}"):
        load_config(tmp_path / "f.toml")


def test_a_rule_is_overridden_alone_and_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "f.toml").write_text('topology = "c.csv"\n[rules.flap]\nhalf_life = "1h30m"')
    config, default = load_config(tmp_path / "f.toml"), load_config(None)
    assert config.topology == tmp_path / "c.csv"
    assert config.rules.flap == default.rules.flap.model_copy(update={"half_life": 5400})


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        text = message(run(tmp_path, EMULATOR, address), 1)
    assert f"cannot listen on {address}: the port is already in use" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "package"), [("infiniband", "infiniband-diags"), ("ethtool", "ethtool")]
)
def test_a_missing_tool(tmp_path, source, package):
    done = run(tmp_path, f'[[collector]]\ntype = "{source}"', env=without_tools(tmp_path))
    assert f"is not on the PATH; install the {package} package" in message(done, 1)


@pytest.mark.slow
def test_a_device_that_cannot_be_opened(tmp_path):
    tool = tmp_path / "ibnetdiscover"
    tool.write_text('#!/bin/sh\necho "ibwarn: can\'t open UMAD port ((null):0)" >&2\nexit 255\n')
    tool.chmod(0o755)
    done = run(tmp_path, '[[collector]]\ntype = "infiniband"', env=without_tools(tmp_path))
    assert "permission" in message(done, 1)


def test_no_permission_names_the_device(tmp_path, monkeypatch):
    (tmp_path / "umad0").touch(0o000)
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    root = os.geteuid() == 0
    try:
        if root:
            os.seteuid(NOBODY)
        error = explain("can't open UMAD port", None, type(tmp_path)())
    finally:
        if root:
            os.seteuid(0)
    assert isinstance(error, SetupError)
    assert "no permission to open umad0" in str(error)


@pytest.mark.slow
def test_one_unusable_source_does_not_stop_the_others(tmp_path):
    config = f'interval = "0.1s"\n{EMULATOR}[[collector]]\ntype = "infiniband"\n'
    with Daemon(tmp_path, config=config, env=without_tools(tmp_path)) as daemon:
        (incident,) = daemon.until(lambda: daemon.api("incidents"), "source_down")
        assert incident["kind"] == "source_down"
        assert incident["severity"] == "warning"
        assert "infiniband-diags" in incident["cause"]
        assert daemon.log.count("is not on the PATH") == 1
        assert get(f"{daemon.url}/readyz")[0] == 200


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["inspect", sys.executable], 2, "it is not text"),
        (["analyze", "absent.csv"], 2, "absent.csv: No such file"),
        (["emulate", "--out", "x", "--fabric", "tiny"], 2, "use default, small, three-level"),
        (["demo", "--listen", "nowhere"], 2, "--listen: expected HOST:PORT"),
        (["status", "--url", f"127.0.0.1:{free_port()}"], 1, "start the daemon"),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else "",
)
def test_other_mistakes(tmp_path, arguments, status, expected):
    assert expected in message(fabwatch(*arguments, cwd=tmp_path), status)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["analyze", "--bogus"], "--bogus"),
        (["job"], "see `fabwatch job --help`"),
        (["demo", "--seed", "x"], "--seed"),
        (["stauts"], "No such command 'stauts'"),
    ],
)
def test_a_mistake_in_the_command_is_one_line(arguments, said):
    assert said in message(fabwatch(*arguments), 2)


def test_emulate_leaves_a_sites_own_tables_alone(tmp_path):
    (plan := tmp_path / "topology.csv").write_text("mine")
    arguments = "emulate", "--out", tmp_path, "--fabric", "small", "--hours", "0.1"
    assert "choose another folder" in message(fabwatch(*arguments), 2)
    assert (list(tmp_path.iterdir()), plan.read_text()) == ([plan], "mine")
