"""Prometheus's file_sd lists of targets."""

import json
import subprocess
import sys

import pytest

from fabwatch.formats.targets import Target, parse_file_sd
from fabwatch.util.errors import ParseError
from tests.support.processes import need

SCALARS = ["10:30", "no", "007", "0x1F", "1e3", "1_000", "2026-01-31", "9100"]
LOOKS_TYPED = "".join(f"- targets: [{x}]\n  labels: {{__metrics_path__: {x}}}\n" for x in SCALARS)
DOUBLINGS = "".join(f"  - &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.parametrize(
    "text",
    [
        '[{"targets": ["a", "b:2"]}, {"targets": ["c"], "labels": {"__scheme__": "https"}}]',
        "---\n- targets: ['a', \"b:2\"]  # GPUs\n- labels: {__scheme__: https}\n  targets: [c]\n",
        "- targets:\n  - a\n  - 'b:2'\n\n- labels:\n    job: a b c\n    rack: ''\n"
        "    __scheme__: https\n  targets:\n    - c\n",
        "-\n  targets: [\n    a,\n    b:2\n  ]\n- targets: [c]\n  labels:\n    __scheme__: 'https'",
        "[{targets: [a, b:2]}, {targets: [c], labels: {__scheme__: https}}]",
        "- {targets: [a, b:2]}\n- targets: [c]\n  labels:\n    __scheme__: >-\n      https\n",
        "- targets: [a, b:2]\n- labels: &tls {__scheme__: https}\n- {targets: [c], labels: *tls}",
        "- targets: [a, b:2]\n- &tls {labels: {__scheme__: https}}\n- {<<: *tls, targets: [c]}",
        "- &a {targets: [a]}\n- &b {<<: *a, targets: [b:2]}\n"
        "- {<<: *b, targets: [c], labels: {__scheme__: https}}",
        "- targets: [a, b:2]\n---\n- {targets: [c], labels: {__scheme__: https}}\n---\n",
    ],
)
def test_file_sd_in_json_and_yaml(text):
    assert parse_file_sd(text, 1) == [Target("a", 1), Target("b", 2), Target("c", 1, "https")]


def test_scalars_that_look_like_numbers_or_booleans_stay_text():
    targets = parse_file_sd(LOOKS_TYPED, 1)
    assert [str(x).removesuffix(":1") for x in targets] == SCALARS
    assert [x.path for x in targets] == [f"/{x}" for x in SCALARS]


def test_promtool_reads_the_same_scalars(tmp_path):
    (tmp_path / "targets.yml").write_text(LOOKS_TYPED)
    job = {"job_name": "j", "file_sd_configs": [{"files": ["targets.yml"]}]}
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
    promtool = need("promtool", "prometheus")
    command = [promtool, "check", "service-discovery", "--timeout=3s", "config.yml", "j"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    labels = [each["discoveredLabels"] for each in json.loads(output)]
    theirs = {x["__address__"]: f"/{x['__metrics_path__']}" for x in labels}
    assert {str(x).removesuffix(":1"): x.path for x in parse_file_sd(LOOKS_TYPED, 1)} == theirs


@pytest.mark.parametrize(
    ("value", "path"), [("~", None), ("null", None), ("'null'", "/null"), ("!!int 007", "/007")]
)
def test_only_an_unquoted_null_is_unset(value, path):
    (target,) = parse_file_sd(f"- targets: [a]\n  labels: {{__metrics_path__: {value}}}", 1)
    assert target.path == path


@pytest.mark.parametrize("text", ["[]", "# None yet.", "- targets:\n  labels:\n"])
def test_a_file_may_have_no_targets(text):
    assert parse_file_sd(text, 1) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# a\ntargets: [a]", "expected a list"),
        ("# a\n- targets: [a,\n", "not valid YAML"),
        ('[\n{"targets": ["a"', "not valid YAML or JSON"),
        ("-\n  targets: *all", "undefined alias"),
        ("- targets: [a]\n- targets: b", "targets: "),
        ("- targets: [a]\n- target: [b]", "unknown key 'target'"),
        ("- targets: [a]\n- {targets: [b], lables: {}}", "unknown key 'lables'"),
        ("- targets: [a]\n  targets: [b]", "the key 'targets' is repeated"),
        ("- targets: [a]\n- gpu01", "a group: expected an object"),
        ("- targets: [a]\n- targets: [b:70000]", "expected HOST or HOST:PORT"),
        ("# \N{EM DASH}\n- targets: [\0]", "control characters"),
        ("#\n- !!python/object/apply:os.getpid []", "expected a scalar"),
        ("#\n- &a [*a]", "aliases expanded"),
        pytest.param("#\n" + "[" * 100_000, "nested too deeply|nesting depth", id="deep flow"),
        pytest.param("#\n" + "- " * 100_000, "nested too deeply", id="deep block"),
    ],
)
def test_bad_input_is_refused_with_its_line(text, message):
    with pytest.raises(ParseError, match=f"^line 2: .*({message})"):
        parse_file_sd(text, 1)


def test_aliases_that_double_at_each_step_are_refused():
    with pytest.raises(ParseError, match="aliases expanded"):
        parse_file_sd(f"- other:\n  - &a0 {{k: v}}\n{DOUBLINGS}", 1)


def test_json_does_not_import_pyyaml():
    code = (
        "import sys; from fabwatch.formats.targets import parse_file_sd;"
        " parse_file_sd('[]', 1); sys.exit('yaml' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
