"""Queries that keep to the chosen fabric, and count it once however many daemons watch it."""

DAEMONS = 'fabwatch_build_info{fabric="$fabric"}'
DAEMONS_IN_RANGE = f"last_over_time({DAEMONS}[$__range] @ end())"
MAX_LINES, MAX_ROWS = 8, 20
UNMENDED = {
    "symbols": "symbol_errors",
    "codewords": "uncorrected_codewords",
    "packets": "rx_errors",
}


def each(expression: str, daemons: str = DAEMONS) -> str:
    """As each of the fabric's daemons has it."""
    return f"({expression} and on (job, instance) {daemons})"


def once(expression: str, by: str = "", daemons: str = DAEMONS, how: str = "max") -> str:
    return f"{how}{f' by ({by}) ' if by else ''}{each(expression, daemons)}"


def rate(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


def per_bar(counter: str) -> str:
    return f"round(increase({counter}[$__interval]))"


def grown(counter: str, by: str = "") -> str:
    """Over the dashboard's range, of a total that the daemon stores.

    After a crash it goes on from a little lower, which increase() would take for a start from 0.
    """
    steps = f"clamp_min({counter} - {counter} offset $__interval, 0)[$__range:$__interval]"
    return once(f"sum_over_time({steps})", by, DAEMONS_IN_RANGE)


def worst_lines(gauge: str, by: str, how: str = "max") -> str:
    """The same few throughout the range: a plain topk would choose anew at every step."""
    extremes = once(f"{how}_over_time({gauge}[$__range] @ end())", by, DAEMONS_IN_RANGE, how)
    pick = "topk" if how == "max" else "bottomk"
    return f"{once(gauge, by, how=how)} and on ({by}) {pick}({MAX_LINES}, {extremes})"


def seen(window: str) -> str:
    """The share of links that a daemon could read."""
    shares = "delta(fabwatch_seen_seconds_total[{0}]) / delta(fabwatch_step_timestamp_seconds[{0}])"
    return f"clamp({shares.format(window)}, 0, 1)"
