"""Reports the watch list. The engine's caller compares the links, and passes in the result."""

from collections.abc import Iterator

from fabwatch.engine.step import Detector, Step
from fabwatch.model.finding import Finding, Severity
from fabwatch.model.kinds import Kind
from fabwatch.model.remedy import Verb, at_port
from fabwatch.model.rules import Rules
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.units import rounded

_WORDS = {
    "raw_ber": "high raw BER",
    "rx_power_dbm": "low received power",
    "tx_power_dbm": "low transmitted power",
    "bias_ma": "high laser bias",
    "temperature_celsius": "high temperature",
}


class OutlierDetector(Detector):
    def __init__(self, rules: Rules) -> None:
        self._since: dict[int, float] = {}

    def sync_state(self, codec: StateCodec) -> None:
        self._since = codec.value("since", dict[int, float], self._since)

    def update(self, step: Step) -> Iterator[Finding]:
        wiring = step.wiring
        ranked = sorted(step.inputs.outliers, key=lambda each: each.distance)
        worst = {int(wiring.link_of[each.port]): each for each in ranked}
        self._since = {link: self._since.get(link, step.now) for link in worst}
        for link, outlier in worst.items():
            port = wiring.ports[outlier.port]
            yield Finding(
                kind=Kind.OUTLIER,
                severity=Severity.INFO,
                subject=step.subject(link),
                ports=wiring.ends(link),
                began_at=self._since[link],
                summary=(
                    f"{wiring.link_name(link)}: {port} is unlike its {outlier.peers:,} peers, with"
                    f" {', '.join(_WORDS[name] for name in outlier.measures)}"
                ),
                cause="Several measures are poor at once, which suggests a weak module.",
                remedies=at_port(wiring, outlier.port, Verb.INSPECT_LATER),
                evidence={
                    "port": str(port),
                    "distance": rounded(outlier.distance),
                    "measures": {name: rounded(each) for name, each in outlier.measures.items()},
                },
            )
