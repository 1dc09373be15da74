"""What is being lost, to which faults, and by which jobs."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from .frame import Row, frame
from .panels import (
    GPU_HOURS,
    LEVEL,
    WARN_FROM_ONE,
    TableColumn,
    bars,
    chart,
    dashed,
    incidents,
    listing,
    number,
    stacked,
)
from .promql import each, grown, once, per_bar, rate, seen, worst_lines


def board() -> Dashboard:
    rows = {"Now": _now(), "Cost": _cost(), "The fabric": _fabric()}
    return frame("overview", "Which faults to fix first, and what they cost.", rows)


def _now() -> Row:
    def count(severity: str) -> str:
        counts = each(f'fabwatch_incidents{{severity="{severity}"}}')
        return f"max(sum by (job, instance) {counts})"

    return [
        number(
            "GPUs lost now",
            "The estimated throughput that faults are costing now, in GPUs.",
            once("fabwatch_gpus_lost"),
            steps=WARN_FROM_ONE,
            decimals=1,
        ),
        number(
            "GPUs at risk",
            "GPUs whose jobs use a faulty link, whether or not it slows them yet.",
            once("fabwatch_gpus_at_risk"),
            steps=WARN_FROM_ONE,
        ),
        number(
            "Lost in this range",
            "The estimated GPU time lost to faults while Prometheus was scraping.",
            f"{grown('fabwatch_gpu_lost_seconds_total')} / 3600",
            GPU_HOURS,
            decimals=1,
        ),
        number(
            "Critical",
            "Incidents that are costing GPU time now, or are about to.",
            count("critical"),
            steps=((None, "green"), (1, "red")),
        ),
        number(
            "Warnings", "Incidents that need someone today.", count("warning"), steps=WARN_FROM_ONE
        ),
        number(
            "Links seen",
            "The share of links read in the last 15 minutes. Faults on the rest go unnoticed.",
            once(seen("15m")),
            "percentunit",
            ((None, "red"), (0.75, "green")),
        ),
        incidents(
            "Incidents, costliest first",
            "Unresolved warning and critical incidents. Click a port to open its link.",
            '{severity!="info"}',
        ),
    ]


def _cost() -> Row:
    lost = {
        "expected": once("fabwatch_gpus_lost"),
        "{{bound}}": once("fabwatch_gpus_lost_bound", "bound"),
    }
    causes = once(rate("fabwatch_gpu_lost_by_cause_seconds_total"), "cause")

    def job(metric: str) -> str:
        return once(f"fabwatch_workload_{metric}", "workload")

    jobs = [
        TableColumn("GPUs lost", f"{job('utilization_loss_ratio')} * {job('gpus')}", decimals=1),
        TableColumn("Throughput lost", job("utilization_loss_ratio"), "percentunit", 1),
        TableColumn("GPUs", job("gpus")),
        TableColumn("So far", f"{job('gpu_lost_seconds_total')} / 3600", GPU_HOURS, 1),
    ]
    slowed = worst_lines("fabwatch_workload_utilization_loss_ratio", "workload")
    return [
        dashed(
            chart("GPUs lost", "The estimated loss, with its low and high bounds.", "none", lost),
            "/^(low|high)$/",
        ),
        stacked(
            chart(
                "GPUs lost, by cause",
                "An aborted job is charged at once, and shows as a spike.",
                "none",
                {"{{cause}}": causes},
            )
        ),
        listing("Running jobs", "What faults are costing each job.", {"workload": "Job"}, jobs),
        chart(
            "Jobs slowed the most",
            "The expected share of each job's throughput lost.",
            "percentunit",
            {"{{workload}}": slowed},
        ).height(9),
    ]


def _fabric() -> Row:
    counts = each('fabwatch_incidents{severity!="info"}')
    kinds = f"max by (kind) (sum by (job, instance, kind) {counts}) > 0"
    downs = once(per_bar("fabwatch_tier_link_downs_total"), "tier, level")

    def by_fabric(expression: str) -> str:
        fabrics = "max by (job, instance, fabric) (fabwatch_build_info)"
        return f"max by (fabric) ({expression} * on (job, instance) group_left (fabric) {fabrics})"

    fabrics = [
        TableColumn("GPUs lost", by_fabric("fabwatch_gpus_lost"), decimals=1),
        TableColumn("At risk", by_fabric("fabwatch_gpus_at_risk")),
        TableColumn("Links", by_fabric("fabwatch_links")),
        TableColumn("Daemons", "count by (fabric) (fabwatch_build_info)"),
    ]
    return [
        stacked(
            chart(
                "Incidents by kind",
                "Unresolved warning and critical incidents.",
                "none",
                {"{{kind}}": kinds},
                8,
            )
        ).decimals(0),
        bars(
            chart(
                "Link downs",
                "Counted at each end of a link, including reboots. Level 1-2 is leaf to spine.",
                "none",
                {LEVEL: downs},
                8,
            )
        ),
        listing(
            "Every fabric",
            "Every fabric in this data source, whichever one is chosen above.",
            {"fabric": "Fabric"},
            fabrics,
            8,
        ).height(8),
    ]
