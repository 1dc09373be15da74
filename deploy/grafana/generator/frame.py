"""What every dashboard has: its variables, its rows, and links to the others."""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from .panels import KEEP_CHOICES, SOURCE

Row = Sequence[Builder[model.Panel]]

_TITLES = {
    "overview": "Overview and cost",
    "link": "Link detail",
    "congestion": "Congestion",
    "optics": "Optics and BER",
    "health": "Daemon health",
}


def frame(
    name: str,
    about: str,
    rows: Mapping[str, Row],
    variables: Sequence[dashboard.QueryVariable] = (),
) -> model.Dashboard:
    board = (
        dashboard.Dashboard(f"fabwatch: {_TITLES[name]}")
        .uid(f"fabwatch-{name}")
        .description(about)
        .tags(["fabwatch"])
        .time("now-3h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_variable("fabric", "Fabric", "label_values(fabwatch_build_info, fabric)"))
    )
    for variable in variables:
        board.with_variable(variable)
    for other, title in _TITLES.items():
        if other != name:
            link = dashboard.DashboardLink(title).type(model.DashboardLinkType.LINK)
            board.link(
                link.url(f"/d/fabwatch-{other}?{KEEP_CHOICES}").icon("dashboard").keep_time(True)
            )
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return _finalize(board.build())


def choice(name: str, label: str, query: str) -> dashboard.QueryVariable:
    """Build a variable that offers the values of the label `name` in a query's result."""
    variable = _variable(name, label, f"query_result(count by ({name}) ({query}))")
    return variable.regex(f'/{name}="(.*)"/')


def _variable(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def _finalize(board: model.Dashboard) -> model.Dashboard:
    """Number the panels, and remove SDK defaults that Grafana rejects or that hide the links."""
    for number, panel in enumerate(board.panels, 1):
        panel.id_val = number
        if panel.type_val == "table":
            panel.options.footer = None
    for link in board.links:
        link.placement = None
    for variable in board.templating.list_val:
        variable.auto = variable.auto_min = variable.auto_count = None
    return board
