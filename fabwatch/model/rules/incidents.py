"""The rules for outages, and for opening, grouping and closing incidents."""

from pydantic import Field

from fabwatch.model.settings import Count, Duration, Fraction, Period, Positive, Settings


class IncidentRule(Settings):
    clear_after: Duration
    reopen_within: Duration
    critical_loss: Fraction
    forget_after: Period


class RepairRule(Settings):
    settle: Duration
    prove_for: Period


class FlapWindow(Settings):
    downs: Count
    within: Period


class FlapRule(Settings):
    windows: tuple[FlapWindow, ...] = Field(min_length=1)
    half_life: Period
    clear_below: Positive
    max_penalty: Positive
    time_down_per_point: Period
    settle: Duration
    job_fails_within: Duration


class LinkDownRule(Settings):
    after: Duration


class LogsRule(Settings):
    max_skew: Duration
    lead_time: Duration
    hold: Duration


class CircuitRule(Settings):
    settle: Duration


class SubnetManagerRule(Settings):
    after: Duration
    takeover_timeout: Duration
    init_timeout: Duration
    clear_after: Duration


class NodeDownRule(Settings):
    together: Period
    boot_grace: Duration
    boot_downs: Count
    shortest_reboot: Period
    longest_reboot: Period
    after_job: Duration


class SharedRule(Settings):
    links: int = Field(ge=2)
    legs: int = Field(ge=2)
    intervals: Positive
    together: Duration
    fabric_share: Fraction
    settle: Duration
    warmer_by: Positive
    heat_spread: Positive
    usual_heat_over: Period
    symptoms_begin_within: Duration
    symptoms_end_within: Duration
    cause_found_within: Duration
