import random
from collections import Counter

import numpy as np
import pytest

from fabwatch.collectors.commands import Output
from fabwatch.collectors.infiniband.collector import InfinibandSettings
from fabwatch.collectors.infiniband.discovery import Discoverer
from fabwatch.collectors.infiniband.inventory import Inventory
from fabwatch.collectors.infiniband.states import StateWatch
from fabwatch.collectors.infiniband.worker import Pipeline, build_requests
from fabwatch.formats.infiniband.ib_mad import Attribute
from fabwatch.formats.infiniband.ib_names import Namer
from fabwatch.formats.infiniband.ibnetdiscover import parse_ibnetdiscover
from fabwatch.model import batch
from fabwatch.model.state_codec import StateCodec
from fabwatch.util.errors import InputError
from tests.support.discovery import WHOLE
from tests.support.ib_devices import FEC, Devices

PARTIAL = "\n".join(line for line in WHOLE.split("\n") if "0000000000000030" not in line)


def test_queries_in_flight_stay_within_both_caps():
    lids, draw = [1] * 40 + [2] * 40 + list(range(3, 30)), random.Random(1)
    pipeline, sent, most = Pipeline(lids, in_flight=8, per_node=3), [], 0
    while True:
        sent += pipeline.ready
        pipeline.ready.clear()
        if not pipeline.in_flight:
            break
        most = max(most, len(pipeline.in_flight))
        assert max(Counter(lids[query] for query in pipeline.in_flight).values()) <= 3
        query = draw.choice(sorted(pipeline.in_flight))
        pipeline.done(query, answered=True, again=query % 5 == 0 and sent.count(query) == 1)
    assert sorted(sent) == sorted([*range(len(lids)), *range(0, len(lids), 5)])
    assert most == 8


def test_a_dead_switch_is_not_asked_about_every_port():
    lids = [1] * 64 + [2] * 64
    pipeline, asked = Pipeline(lids, in_flight=8, per_node=1), Counter()
    while pipeline.ready:
        asked[lids[query := pipeline.ready.pop()]] += 1
        pipeline.done(query, answered=lids[query] == 2)
    assert asked == {1: 4, 2: 64}


def peers(targets):
    return {link.a.port: link.b.guid for link in targets.topology.links}


def test_a_node_that_a_scan_missed_is_kept_until_replaced_or_long_gone():
    inventory = Inventory(Namer(), forget_after=1000)
    first = inventory.merge(parse_ibnetdiscover(WHOLE), 0)
    assert inventory.merge(parse_ibnetdiscover(PARTIAL), 10) is first
    replaced = WHOLE.replace("0000000000000030", "0000000000000099")
    assert peers(inventory.merge(parse_ibnetdiscover(replaced), 20))["3"] == 0x99
    assert "3" not in peers(inventory.merge(parse_ibnetdiscover(PARTIAL), 2000))


def test_a_long_stop_does_not_forget_a_cable_that_is_down():
    before, after, arrays = Inventory(Namer(), 1000), Inventory(Namer(), 1000), {}
    before.merge(parse_ibnetdiscover(WHOLE), 0)
    before.merge(parse_ibnetdiscover(PARTIAL), 600)
    before.sync_state(StateCodec(arrays, loading=False))
    after.sync_state(StateCodec(arrays, loading=True))
    assert "3" in peers(after.merge(parse_ibnetdiscover(PARTIAL), 9000))
    assert "3" not in peers(after.merge(parse_ibnetdiscover(PARTIAL), 9500))


async def test_scans_are_periodic_and_rate_limited_after_a_change():
    now, scans = 0, []

    class Tools:
        async def run(self, *argv, plane):
            scans.append(now)
            return Output(0, WHOLE, "")

    discoverer = Discoverer(Tools(), Inventory(Namer(), 1e9), lambda: now, None, 300, 30)
    for now in range(0, 420, 10):
        discoverer.suspects_change |= now < 70
        await discoverer.targets()
        await discoverer.refresh.wait()
    await discoverer.close()
    assert scans == [0, 30, 60, 360]


def test_a_port_whose_counters_moved_is_asked_at_once_with_its_peer():
    targets = Inventory(Namer(), 1e9).merge(parse_ibnetdiscover(WHOLE), 0)
    watch, downs = StateWatch(targets), np.full(len(targets), 4, np.uint64)

    def sweep():
        urgent = watch.urgent({"link_downs": batch.Counter(downs.copy())})
        watch.record({"up": np.where(urgent, 1, np.nan)})
        return {str(targets.ports[row]) for row in np.flatnonzero(urgent)}

    assert len(sweep()) == len(targets)
    assert sweep() == set()
    downs[0] += np.uint64(1)
    assert sweep() == {"leaf01:1", "gpu01:mlx5_0"}
    downs[:] = 0
    assert sweep() == set()


def test_a_port_that_answers_now_and_then_causes_one_scan():
    targets = Inventory(Namer(), 1e9).merge(parse_ibnetdiscover(WHOLE), 0)
    watch, scans = StateWatch(targets), []
    for sweep, answers in enumerate([1, 0, 1, *[0, 0, 0, 0, 1] * 10, *[1] * 40, 0, 0, 0]):
        downs = np.zeros(len(targets), np.uint64)
        downs[0] = 0 if answers else batch.MISSING
        watch.urgent({"link_downs": batch.Counter(downs)})
        scans += [sweep] * watch.record({})
    assert scans == [5, 95]


async def test_only_devices_that_have_fec_counters_are_asked_for_them():
    targets = Inventory(Namer(), 1e9).merge(parse_ibnetdiscover(WHOLE), 0)
    switch = targets.lids[targets.on_switch][0]
    devices = Devices(targets, FEC * (np.arange(targets.lids.max() + 1) == switch))
    devices.counts["corrected_bits"][:] = 9
    counters, own = await devices.sweep(), targets.lids == switch
    assert devices.sent[Attribute.PORT_EXTENDED_SPEEDS_COUNTERS] == np.count_nonzero(own)
    assert ((counters["corrected_bits"].raw == 9) == own).all()


def test_the_m_key_goes_only_in_subnet_datagrams():
    key, one = 0xF122334455667788, np.array([1])

    def sent(attribute):
        return build_requests(attribute, 64, key, 0, one, one)[0, 88:96].tobytes()

    assert sent(Attribute.PORT_INFO) == key.to_bytes(8, "big")
    assert sent(Attribute.PORT_COUNTERS) == bytes(8)


@pytest.mark.parametrize("text", ["0xsecret", "", "0x" + "f" * 17, "1234"])
def test_a_bad_m_key_is_refused_without_being_shown(monkeypatch, text):
    monkeypatch.setenv("KEY", text)
    with pytest.raises(InputError, match="m_key_env") as refusal:
        InfinibandSettings(m_key_env="KEY").m_key()
    assert not text or text not in str(refusal.value)
