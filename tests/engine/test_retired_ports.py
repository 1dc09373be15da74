"""A port that is given the index of one that left long ago inherits nothing from it."""

import random

import numpy as np
import pytest

from fabwatch.engine.common.port_arrays import PortArrays
from fabwatch.engine.engine import Engine
from fabwatch.engine.ingest.port_index import PortIndex, RetiredPorts
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.controls import Remark, Silence
from fabwatch.model.snapshot import Inputs
from fabwatch.model.state_codec import StateCodec
from fabwatch.model.topology import Details, Module, Port
from fabwatch.util.units import DAY, HOUR
from tests.support.churning import INTERVAL, Churning
from tests.support.rig import HALF, START, restarted, rules

PER_DAY = round(DAY / INTERVAL)


def inject_fault(rig, name, how):
    if how == "flap":
        rig.bounce(name, 5)
    elif how == "down":
        rig.down(name)
    elif how == "narrow":
        rig.set_link(name, **HALF)
    elif how == "dim":
        rig.set(name, rx_power_dbm=-9, raw_ber=1e-5, temperature_celsius=80)
        rig.details[name] = Details(Module(part="odd", serial=name))
    else:
        rig.rate(name, tx_stall_seconds=0.6, symbol_errors=50)


def stored_by_port(rig):
    """Read from the checkpoint, so that it does not depend on how the engine finds its columns."""
    arrays, order = {}, [index for _, index in sorted(rig.indices.items())]
    rig.engine.sync_state(StateCodec(arrays, loading=False))
    size = len(rig.snapshot.wiring)
    del arrays["cabling_changes/peer"]  # Its values are indices.
    return {name: x[order] for name, x in arrays.items() if len(x) == size and "json" not in name}


def visible_state(rig):
    details = {name: rig.snapshot.details.get(index) for name, index in rig.indices.items()}
    return details, sorted((x.key, x.severity, x.lead.summary) for x in rig.snapshot.incidents)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_reusing_indices_changes_nothing_but_the_size(seed):
    chance, rigs = random.Random(seed), (Churning(), Churning(reuse=False))
    hosts, kinds = ["h1", "h2", "h3", "h4"], set()
    for day in range(20):
        slot, how = day % 4, chance.choice(["flap", "down", "narrow", "dim", "errors"])
        restart_at = chance.randrange(2 * PER_DAY)
        for step in range(PER_DAY):
            for rig in rigs:
                if step == 1:
                    inject_fault(rig, f"{hosts[slot]}:mlx5_0", how)
                if step == PER_DAY - 1:
                    rig.replace_host(hosts[slot], f"h{100 + day}")
                rig.step()
                if step == restart_at:
                    rig.restart()
            assert visible_state(rigs[0]) == visible_state(rigs[1]), (day, step)
            kinds |= {kind for kind, _ in rigs[0].open}
        hosts[slot] = f"h{100 + day}"
        np.testing.assert_equal(*map(stored_by_port, rigs))
    assert len(kinds) >= 3
    # Two ports leave a day, and an index is free again within nine days.
    assert len(rigs[0].snapshot.wiring) <= 24 + 2 * 9 < len(rigs[1].snapshot.wiring) == 24 + 2 * 20


def arrays_within(whole):
    """Find every PortArrays by reflection, which the engine itself does not use."""
    found, pending = {}, [whole]
    while pending:
        if id(each := pending.pop()) in found:
            continue
        found[id(each)] = each
        if isinstance(each, dict):
            pending += each.values()
        elif isinstance(each, list | tuple | set):
            pending += each
        elif type(each).__module__.startswith("fabwatch.engine"):
            pending += getattr(each, "__dict__", {}).values()
    return [each for each in found.values() if isinstance(each, PortArrays)]


@pytest.mark.parametrize("method", ["erase", "sync_state"])
def test_no_per_port_array_is_overlooked(method, monkeypatch):
    rig = Churning()
    rig.set("h1:mlx5_0", raw_ber_lane0=1e-10, temperature_celsius=40, active=1, sm_lid=1)
    unvisited = {id(each): type(each).__name__ for each in arrays_within(rig.step(2).engine)}
    assert {"Runs", "Receivers", "Level", "Persistence"} <= set(unvisited.values())

    def spy(original):
        def visit(self, argument):
            unvisited.pop(id(self), None)
            original(self, argument)

        return visit

    for kind in {type(each) for each in arrays_within(rig.engine)}:
        monkeypatch.setattr(kind, method, spy(getattr(kind, method)))
    if method == "erase":
        rig.replace_host("h1", "h5").days(9)
    else:
        rig.restart()
    assert not unvisited


def test_a_host_that_is_back_within_a_week_has_its_old_state():
    rig = Churning().step()
    before = rig.indices["h1:mlx5_0"]
    rig.replace_host("h1", "h5").days(7).replace_host("h2", "h6").step()
    assert rig.replace_host("h5", "h1").step().indices["h1:mlx5_0"] == before


def test_a_host_that_is_back_after_its_indices_were_given_away_starts_afresh():
    rig = Churning().step()
    before = rig.indices["h1:mlx5_0"]
    rig.replace_host("h1", "h5").days(9).replace_host("h2", "h6").step()
    assert rig.indices["h6:mlx5_0"] == before
    rig.replace_host("h5", "h1").step().restart().step(2)
    assert rig.indices.keys() >= rig.peer.keys()
    assert not rig.events


def test_an_index_is_kept_while_an_incident_names_it():
    rig = Churning(incident={"reopen_within": "30d"}).step()
    before = rig.indices["h1:mlx5_0"]
    rig.bounce("h1:mlx5_0", 5)
    rig.step(2).replace_host("h1", "h5").days(9).replace_host("h2", "h6").step()
    assert str(rig.snapshot.wiring.ports[before]) == "h1:mlx5_0"


def test_a_long_maintenance_window_reports_what_a_port_was_cabled_to():
    rig = Churning().step()
    window = Silence(1, rig.now, rig.now + 10 * DAY, Remark(0), patterns=("l0",), maintenance=True)
    rig.inputs["silences"] = (window,)
    rig.step().replace_host("h1", "h5").days(9).replace_host("h2", "h6")
    while not rig.step().snapshot.window_reports:
        assert rig.now <= window.ends
    assert "l0:1 was cabled to h1:mlx5_0" in " ".join(rig.snapshot.window_reports[0].worse)


def test_a_replaced_adapter_keeps_its_name_across_a_restart_whatever_its_index():
    def step(engine, hour, *ports):
        now, rows = START + hour * HOUR, [Row(x, {}, {"up": 1}) for x in ports]
        return engine.step(now, [Batch.from_rows(SourceInfo("x"), now, rows)], Inputs())

    engine, old = Engine(rules(), DAY, reuse_indices=True), Port("h1", "mlx5_0", guid=1, number=1)
    step(engine, 0, Port("gone", "1"), old)
    for day in range(1, 11):
        step(engine, 24 * day, old)
    new = old._replace(guid=2)
    snapshot, _ = step(engine, 24 * 11, new)
    assert snapshot.wiring.ports == (new, old)
    engine = restarted(engine, snapshot, Engine(rules(), DAY, reuse_indices=True))
    assert step(engine, 24 * 11 + 1, new)[0].wiring.current.tolist() == [True, False]


def test_a_port_that_was_stored_without_a_time_gets_its_whole_week():
    retired, stored = RetiredPorts(), {}
    StateCodec(stored, loading=False).value("retired", set[int], {3})
    retired.sync_state(StateCodec(stored, loading=True))
    assert not retired.update(START, [3])
    assert retired.release_indices(START + 6 * DAY, ()) == []
    assert retired.release_indices(START + 7 * DAY, ()) == [3]


def test_erasing_leaves_earlier_snapshots_alone():
    rig = Churning().step(2)
    index = rig.indices["h1:mlx5_0"]
    earlier = rig.replace_host("h1", "h5").days(7).snapshot
    for _ in range(2 * PER_DAY):
        held = earlier.totals["tx_bytes"][index]
        if np.isnan(rig.step().snapshot.totals["tx_bytes"][index]):
            break
        earlier = rig.snapshot
    assert np.isnan(rig.snapshot.totals["tx_bytes"][index])
    assert earlier.totals["tx_bytes"][index] == held > 0


def test_a_jobs_host_that_has_no_ports_is_forgotten_once_the_job_is_gone():
    index = PortIndex()
    index.select(Batch.from_rows(SourceInfo("a"), START, [Row(Port("kept", "1"))]))
    index.learn_hosts(["kept", "gone"])
    index.learn_hosts(["busy"])
    index.retire(START, np.zeros(1, np.bool_))
    rows = [Row(Port(name, "1")) for name in ("gone", "busy")]
    index.select(Batch.from_rows(SourceInfo("b"), START, rows))
    assert {node.name for node in index.wiring().nodes if node.role} == {"kept", "busy"}
