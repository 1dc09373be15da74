"""The dashboard for fabwatch's own health, which shows each daemon of a pair separately."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from .frame import Row, frame
from .panels import WARN_FROM_ONE, TableColumn, bars, chart, dashed, listing, number
from .promql import DAEMONS, DAEMONS_IN_RANGE, each, once, per_bar, rate, seen

_DAEMON, _SOURCE, _RECEIVER = "{{instance}}", "{{instance}} {{source}}", "{{instance}} {{receiver}}"
_RED_AT_ZERO = ((None, "red"), (1, "green"))


def board() -> Dashboard:
    rows = {"Now": _now(), "Sources": _sources(), "Receivers": _receivers(), "Daemons": _daemons()}
    return frame(
        "health", "Whether fabwatch is running, reading its sources and sending alerts.", rows
    )


def _now() -> Row:
    age = "timestamp(fabwatch_step_timestamp_seconds) - fabwatch_step_timestamp_seconds"
    failing = f"max(sum by (job, instance) {each('1 - fabwatch_source_up')})"
    return [
        number(
            "Daemons up",
            "This fabric's daemons that answered the last scrape.",
            f"count({DAEMONS}) or vector(0)",
            steps=_RED_AT_ZERO,
        ),
        number(
            "Age of the data",
            "The time from the engine's last step to the scrape. It should be under one interval.",
            once(f"clamp_min({age}, 0)"),
            "s",
        ),
        number(
            "Failing sources",
            "Collectors and schedulers whose last sweep failed.",
            failing,
            steps=WARN_FROM_ONE,
        ),
        number(
            "State is saved",
            "If state cannot be saved, detection continues, but a restart loses recent changes.",
            once("fabwatch_state_ok", how="min"),
            "bool_yes_no",
            _RED_AT_ZERO,
        ),
        number(
            "Unmatched hosts",
            "Hosts of running jobs with no known port. Their faults are not priced.",
            once("fabwatch_unmatched_hosts"),
            steps=WARN_FROM_ONE,
        ),
        number(
            "Nameless adapters",
            "Adapters whose host is unknown. Add a hosts table to name them.",
            once("fabwatch_nameless_adapters"),
            steps=WARN_FROM_ONE,
        ),
    ]


def _sources() -> Row:
    def source(expression: str) -> str:
        return once(expression, "instance, source")

    last_read = "1000 * fabwatch_source_last_success_timestamp_seconds"
    sources = [
        TableColumn("Up", source("fabwatch_source_up"), "bool_yes_no"),
        TableColumn("Last read", source(last_read), "dateTimeFromNow"),
    ]
    bad = {_SOURCE + " {{reason}}": each(per_bar("fabwatch_source_bad_readings_total"))}
    missed = {
        f"{_SOURCE} failed": each(per_bar("fabwatch_source_failures_total")),
        f"{_SOURCE} skipped": each(per_bar("fabwatch_source_skipped_sweeps_total")),
    }
    labels = {"instance": "Daemon", "source": "Source"}
    return [
        listing(
            "Sources", "`fabwatch status` says why one fails.", labels, sources, descending=False
        ).height(8),
        chart(
            "Links seen",
            "The share of links read, over 15 minutes.",
            "percentunit",
            {_DAEMON: each(seen("15m"))},
        ).max(1),
        chart(
            "Sweep time",
            "How long each source's last successful sweep took.",
            "s",
            {_SOURCE: each("fabwatch_source_sweep_duration_seconds")},
        ),
        bars(
            chart(
                "Sweeps missed",
                "Sweeps that failed, or were skipped because the previous one was still running.",
                "none",
                missed,
            )
        ),
        bars(
            chart(
                "Bad readings",
                "Readings that could not be true, and were left out.",
                "none",
                bad,
                24,
            )
        ),
    ]


def _receivers() -> Row:
    def receiver(expression: str) -> str:
        """Query a receiver's metric, with 0 for a daemon that has no receivers."""
        return f"{each(expression)} or on (job, instance) 0 * {DAEMONS}"

    def counted(name: str) -> str:
        return receiver(per_bar(f"fabwatch_notifications_{name}_total"))

    failures = {
        f"{_RECEIVER} failed": counted("failures"),
        f"{_RECEIVER} dropped": counted("dropped"),
    }
    waiting = {_RECEIVER: receiver("fabwatch_notifications_queued")}
    return [
        bars(
            chart(
                "Alerts sent",
                "Events that a receiver accepted.",
                "none",
                {_RECEIVER: counted("sent")},
                8,
            )
        ),
        bars(
            chart(
                "Failures",
                "A failed attempt is retried. A dropped event is lost.",
                "none",
                failures,
                8,
            )
        ),
        chart(
            "Alerts waiting",
            "Queued alerts are sent once the receiver is back.",
            "none",
            waiting,
            8,
        ).decimals(0),
    ]


def _daemons() -> Row:
    step = {
        _DAEMON: each("fabwatch_step_duration_seconds"),
        "interval": once("fabwatch_interval_seconds"),
    }
    up = {_DAEMON: each("up", DAEMONS_IN_RANGE)}
    series = {_DAEMON: each("scrape_samples_scraped")}
    return [
        chart("Up", "Whether Prometheus could scrape each daemon.", "none", up, 8)
        .max(1)
        .decimals(0),
        dashed(
            chart("Step time", "The engine must finish well within an interval.", "s", step, 8),
            "/^interval$/",
        ),
        chart(
            "Series",
            "The series in each scrape. metrics.ports in the config controls most of them.",
            "short",
            series,
            8,
        ),
        chart(
            "CPU",
            "The daemon's share of one core, not counting the tools that it runs.",
            "percentunit",
            {_DAEMON: each(rate("process_cpu_seconds_total"))},
            8,
        ),
        chart(
            "Memory",
            "The daemon's resident memory.",
            "bytes",
            {_DAEMON: each("process_resident_memory_bytes")},
            8,
        ),
        chart(
            "History on disk",
            "The size of stored history, which is limited by history.budget.",
            "bytes",
            {_DAEMON: each("fabwatch_history_bytes")},
            8,
        ),
    ]
