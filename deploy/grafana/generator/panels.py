"""The few kinds of panel that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from .promql import MAX_ROWS, each, once

SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
GPU_HOURS = "suffix: GPU-h"
LEVEL = "{{tier}} {{level}}"
KEEP_CHOICES = "${datasource:queryparam}&${fabric:queryparam}"

Steps = Sequence[tuple[float | None, str]]  # From each value up, a colour.
WARN_FROM_ONE: Steps = ((None, "green"), (1, "orange"))

_Panel = TypeVar("_Panel", stat.Panel, table.Panel, timeseries.Panel)
_NEEDS_PORTS = (
    " Needs per-port series. On a fabric of over 10,000 ports, only links with an incident have"
    ' them, unless fabwatch\'s config has metrics.ports = "all".'
)
_TO_LINK = (
    f"/d/fabwatch-link?{KEEP_CHOICES}&${{__url_time_range}}"
    "&var-node=${__data.fields.node:percentencode}&var-port=${__data.fields.port:percentencode}"
)


class TableColumn(NamedTuple):
    title: str
    query: str
    unit: str = "none"
    decimals: int | None = None


def number(
    title: str, about: str, query: str, unit: str = "none", steps: Steps = (), decimals: int = 0
) -> stat.Panel:
    thresholds = [model.Threshold(*step) for step in steps or [(None, "text")]]
    return (
        _panel(stat.Panel(), title, about, [query], width=4, height=4)
        .with_target(_target(0, query).instant())
        .unit(unit)
        .decimals(decimals)
        .thresholds(dashboard.ThresholdsConfig().steps(thresholds))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .max_data_points(1000)
        .interval("1m")
    )


def chart(
    title: str, about: str, unit: str, lines: Mapping[str, str], width: int = 12
) -> timeseries.Panel:
    """Build a time series chart. `lines` maps each legend to its query."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI)
    panel = (
        _panel(timeseries.Panel(), title, about, list(lines.values()), width, height=8)
        .unit(unit)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(styles.SortOrder.DESCENDING))
        .show_points(styles.VisibilityMode.NEVER)
    )
    for place, (name, query) in enumerate(lines.items()):
        panel.with_target(_target(place, query).range().legend_format(name))
    if unit == "sci":
        scale = common.ScaleDistributionConfig().type(styles.ScaleDistribution.LOG).log(10)
        return panel.scale_distribution(scale).decimals(1)
    return panel if unit in ("dBm", "celsius") else panel.min(0)


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(40)


def bars(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.draw_style(styles.GraphDrawStyle.BARS).fill_opacity(80).interval("2m").decimals(0)


def dashed(panel: timeseries.Panel, legends: str) -> timeseries.Panel:
    style = common.LineStyle().fill("dash").dash([8, 8]).build()
    return panel.override_by_regexp(legends, [model.DynamicConfigValue("custom.lineStyle", style)])


def listing(
    title: str,
    about: str,
    labels: dict[str, str],
    columns: Sequence[TableColumn],
    width: int = 12,
    descending: bool = True,
) -> table.Panel:
    """Build a table with a row for each set of `labels`, sorted by the first titled column.

    Columns without a title are hidden.
    """
    queries = [column.query for column in columns]
    panel = _panel(table.Panel(), title, about, queries, width, height=9)
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]]
    titled = {value: x.title for value, x in zip(values, columns, strict=True) if x.title}
    # Where only the first query has an answer, Grafana leaves its letter out.
    names = labels | ({"Value": columns[0].title} if columns[0].title else {}) | titled
    if "action" in names:
        names["action"] = names.pop("action")  # It is long, so it goes last.
    for place, column in enumerate(columns):
        panel.with_target(_target(place, column.query).instant().format(PromQueryFormat.TABLE))
        if column.title:
            _set(panel, column.title, unit=column.unit, decimals=column.decimals)
    if "port" in labels:
        _set(panel, labels["port"], links=[{"title": "Open this link", "url": _TO_LINK}])
    if "action" in labels:
        _set(panel, labels["action"], **{"custom.minWidth": 500, "custom.inspect": True})
    order = {name: place for place, name in enumerate(names)}
    for name, options in (
        ("merge", {}),
        ("filterFieldsByName", {"include": {"names": list(names)}}),
        ("organize", {"indexByName": order, "renameByName": names}),
    ):
        panel.with_transformation(model.DataTransformerConfig(id_val=name, options=options))
    first = common.TableSortByFieldState().display_name(next(iter(titled.values())))
    panel.cell_options(styles.TableAutoCellOptions())
    return panel.sort_by([first.desc(descending)]).min_width(90)


def worst_ports(
    title: str, about: str, columns: Sequence[TableColumn], descending: bool = True
) -> table.Panel:
    """Build a table of the ports that rank worst by the first column."""
    first, *others = (x._replace(query=once(x.query, "node, port")) for x in columns)
    worst = f"{'topk' if descending else 'bottomk'}({MAX_ROWS}, {first.query})"
    chosen = [x._replace(query=f"{x.query} and on (node, port) {worst}") for x in others]
    labels = {"node": "Node", "port": "Port"}
    return listing(title, about, labels, [first._replace(query=worst), *chosen], 12, descending)


def incidents(title: str, about: str, *selectors: str) -> table.Panel:
    matching = " or ".join(f"fabwatch_incident_info{selector}" for selector in selectors or [""])
    rows = f"topk by (key) (1, {each(f'({matching})')})"
    labels = {"severity": "Severity", "kind": "Kind", "node": "Node", "port": "Port"}
    labels |= {"peer_node": "Far node", "peer_port": "Far port", "source": "Source"}

    def of_rows(metric: str, by: str = "key") -> str:
        return f"max by ({by}) (fabwatch_incident_{metric} and on (job, instance, key) {rows})"

    columns = [
        TableColumn("", f"max by (key, {', '.join(labels)}) ({rows})"),
        TableColumn("GPUs lost", of_rows("gpus_lost"), decimals=1),
        TableColumn("At risk", of_rows("gpus_at_risk")),
        TableColumn("So far", f"{of_rows('gpu_lost_seconds_total')} / 3600", GPU_HOURS, 1),
        TableColumn("Opened", f"{of_rows('opened_timestamp_seconds')} * 1000", "dateTimeFromNow"),
        TableColumn("Silenced", of_rows("silenced"), "bool_yes_no"),
        TableColumn("", of_rows("action_info", "key, action")),
    ]
    panel = listing(title, about, labels | {"action": "Action"}, columns, width=24)
    return panel.height(7)


def _panel(
    panel: _Panel, title: str, about: str, queries: Sequence[str], width: int, height: int
) -> _Panel:
    if any("fabwatch_port_" in query for query in queries):
        about += _NEEDS_PORTS
        if not isinstance(panel, table.Panel):  # There it would fill every empty cell.
            panel.no_value("No per-port series")
    return panel.title(title).description(about).datasource(SOURCE).span(width).height(height)


def _target(place: int, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[place]).datasource(SOURCE).expr(query)


def _set(panel: table.Panel, column: str, **properties: object) -> None:
    given = [model.DynamicConfigValue(*pair) for pair in properties.items() if pair[1] is not None]
    panel.override_by_name(column, given)
