"""Queries that keep to the chosen fabric, and count it once however many daemons watch it."""

DAEMONS = 'fabwatch_build_info{fabric="$fabric"}'
DAEMONS_IN_RANGE = f"last_over_time({DAEMONS}[$__range] @ end())"
MAX_LINES, MAX_ROWS = 8, 20
UNCORRECTED = {
    "symbols": "symbol_errors",
    "codewords": "uncorrected_codewords",
    "packets": "rx_errors",
}


def each(expression: str, daemons: str = DAEMONS) -> str:
    """Limit an expression to the fabric's daemons, keeping one series for each daemon."""
    return f"({expression} and on (job, instance) {daemons})"


def once(expression: str, by: str = "", daemons: str = DAEMONS, how: str = "max") -> str:
    return f"{how}{f' by ({by}) ' if by else ''}{each(expression, daemons)}"


def rate(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


def per_bar(counter: str) -> str:
    return f"round(increase({counter}[$__interval]))"


def grown(counter: str, by: str = "") -> str:
    """Query how much a stored total grew over the dashboard's range.

    After a crash the total resumes a little lower, which increase() would treat as a reset to 0.
    """
    steps = f"clamp_min({counter} - {counter} offset $__interval, 0)[$__range:$__interval]"
    return once(f"sum_over_time({steps})", by, DAEMONS_IN_RANGE)


def worst_lines(gauge: str, by: str, how: str = "max") -> str:
    """Query the worst few series over the whole range. A plain topk would change at every step."""
    extremes = once(f"{how}_over_time({gauge}[$__range] @ end())", by, DAEMONS_IN_RANGE, how)
    pick = "topk" if how == "max" else "bottomk"
    return f"{once(gauge, by, how=how)} and on ({by}) {pick}({MAX_LINES}, {extremes})"


def seen(window: str) -> str:
    """Query the share of links that a daemon could read."""
    shares = "delta(fabwatch_seen_seconds_total[{0}]) / delta(fabwatch_step_timestamp_seconds[{0}])"
    return f"clamp({shares.format(window)}, 0, 1)"
