"""What can be checked with neither Grafana nor a Prometheus."""

import json
import re
import shutil
from itertools import product

import pytest

from tests.support.deployment import DASHBOARDS, DEPLOY, RULES, TOOLS, output, panels, queries
from tests.tools import metric_reference

# Grafana's own names for them. Its types take any text.
UNITS = {"none", "short", "sci", "percentunit", "bool_yes_no", "s", "dateTimeFromNow", "cps"}
UNITS |= {"bps", "bytes", "dB", "dBm", "amp", "celsius", "suffix: GPU-h"}
PLUGINS = {"stat": "Stat", "table": "Table", "timeseries": "TimeSeries"}
CUSTOM = {"stat": "never", "table": "TableFieldOptions", "timeseries": "GraphFieldConfig"}

each_board = pytest.mark.parametrize("board", DASHBOARDS.values(), ids=DASHBOARDS)


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # Older Grafanas cannot read it.
def test_the_files_are_current():
    from deploy.grafana import generator

    committed = {path: path.read_text() for path in generator.FOLDER.iterdir()}
    assert generator.files() == committed, "run python -m deploy.grafana.generator"
    assert len(committed) == 5


def test_grafanas_types_accept_every_dashboard_and_its_panels_options(tmp_path):
    modules = TOOLS / "grafana/node_modules"
    if not (modules.is_dir() and shutil.which("node")):
        pytest.skip("Grafana's types are missing: install npm, and run .ci/install-tools")
    lines = [
        'import type {Dashboard, GraphFieldConfig, TableFieldOptions} from "@grafana/schema";',
        # JSON has text where the types have enums.
        "type J<T> = T extends string ? `${T}` : T extends object ? {[K in keyof T]: J<T[K]>} : T;",
    ]
    for plugin, name in PLUGINS.items():
        module = (
            f"@grafana/schema/dist/esm/raw/composable/{plugin}/panelcfg/x/{name}PanelCfg_types.gen"
        )
        lines.append(f'import type {{Options as {plugin}}} from "{module}";')
    typed = [("Dashboard", board) for board in DASHBOARDS.values()]
    for panel in (panel for board in DASHBOARDS.values() for panel in panels(board)):
        typed.append((panel["type"], panel["options"]))
        if custom := panel["fieldConfig"]["defaults"].get("custom"):
            typed.append((CUSTOM[panel["type"]], custom))
    lines += [f"const v{n}: J<{kind}> = {json.dumps(x)};" for n, (kind, x) in enumerate(typed)]
    lines += ["// @ts-expect-error", 'const wrong: J<Dashboard> = {schemaVersion: 1, titel: ""};']
    (tmp_path / "check.ts").write_text("\n".join(lines))
    (tmp_path / "node_modules").symlink_to(modules)
    flags = ("--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--lib", "es2022")
    output(modules / ".bin/tsc", *flags, "check.ts", cwd=tmp_path)


@each_board
def test_panels_are_of_known_types_and_units_and_say_what_they_show(board):
    for panel in panels(board):
        assert panel["type"] in PLUGINS
        assert panel["description"]
        fields = panel["fieldConfig"]
        overridden = [x for each in fields["overrides"] for x in each["properties"]]
        units = {x["value"] for x in overridden if x["id"] == "unit"}
        assert (units or {fields["defaults"]["unit"]}) <= UNITS
        per_port = any("fabwatch_port_" in target["expr"] for target in panel["targets"])
        assert per_port == ("per-port series" in panel["description"])
        sources = {each["datasource"]["uid"] for each in (panel, *panel["targets"])}
        assert sources == {"${datasource}"}


@each_board
def test_panels_fill_the_grid_with_no_gap_or_overlap(board):
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [
        cell
        for at in places
        for cell in product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert sorted(cells) == list(product(range(24), range(len(cells) // 24)))


@each_board
def test_variables_and_links_lead_somewhere(board):
    text = json.dumps(board)
    defined = {variable["name"] for variable in board["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]\w*)", text)) <= defined
    assert set(re.findall(r"/d/([\w-]+)", text)) | {board["uid"]} == DASHBOARDS.keys()


def test_nothing_is_added_up_across_daemons():
    assert [
        name for name, x in queries() if re.search(r"sum\b(?! by \(job, inst)", x["expr"])
    ] == []


def test_every_metric_that_is_named_exists():
    """A misspelt one is no error to Prometheus, and an `or` would hide it."""
    files = [*DEPLOY.glob("grafana/dashboards/*"), *RULES.glob("*.yml")]
    named = {x for file in files for x in re.findall(r"(?<!:)fabwatch_\w+", file.read_text())}
    assert named <= set(re.findall(r"fabwatch_\w+", metric_reference.PAGE.read_text()))
