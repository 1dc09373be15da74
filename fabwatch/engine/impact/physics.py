"""The formulas that turn a link's fault into a job's lost time."""

import math

from fabwatch.model.rules import ImpactRule

_MIN_BANDWIDTH = 1e-6


def throughput_loss(comm_share: float, bandwidth_lost: float) -> float:
    """Return the throughput lost when every GPU waits for the slowest link in each step."""
    remaining = max(1 - bandwidth_lost, _MIN_BANDWIDTH)
    return 1 - 1 / (1 + comm_share * (1 / remaining - 1))


def goodput(rule: ImpactRule, error_ratio: float, timeout_share: float, gbps: float) -> float:
    """The share of bandwidth left by go-back-N, when some losses also wait for the timeout."""
    packet_bits = rule.packet_bytes * 8
    loss = -math.expm1(-error_ratio * packet_bits)
    resending = (1 - loss) / (1 + (rule.packets_in_flight - 1) * loss)
    packet_seconds = packet_bits / (gbps * 1e9)
    return resending / (1 + loss * timeout_share * rule.retry_timeout / packet_seconds)


def stall_seconds(rule: ImpactRule, outage: float) -> float:
    """Round an outage up to the connection's next retry, which is when it resumes."""
    return math.ceil(outage / rule.retry_timeout) * rule.retry_timeout
