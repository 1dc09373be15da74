import random

import numpy as np
import pytest
from scipy.special import chdtrc

from fabwatch.ml.outliers import WatchList, chance_beyond
from fabwatch.model.snapshot import Inputs
from fabwatch.offline.analysis import run_analysis
from tests.support.processes import until
from tests.support.rig import Rig, names, rules

WEAK = {"raw_ber": 3e-7, "rx_power_dbm": -3, "temperature_celsius": 58}


def fleet():
    rig, draw = Rig(hosts=16, interval=300), random.Random(2)
    for name in rig.peer:
        rig.set(name, raw_ber=10 ** draw.gauss(-8.5, 0.6), rx_power_dbm=draw.gauss(-1, 0.5))
        rig.set(name, temperature_celsius=draw.gauss(45, 3))
    return rig


def watched(rig):
    def steps():
        for _ in range(12):
            rig.now += rig.interval
            yield rig.now, [rig.batch()]

    return run_analysis(rules(), rig.engine, steps(), Inputs(rig.plan)).incidents


@pytest.mark.slow
def test_a_link_within_every_limit_but_poor_on_several_measures():
    rig = fleet()
    rig.set("h3:mlx5_1", **WEAK)
    (incident,) = watched(rig)
    assert incident.kind == "outlier"
    assert incident.severity == "info"
    assert names(incident.ports) == {"h3:mlx5_1", "l1:3"}
    assert incident.lead.evidence["measures"].keys() == WEAK.keys()


def test_one_poor_measure_good_ones_or_another_technology_are_not_enough():
    rig = fleet()
    rig.set("h1:mlx5_0", raw_ber=5e-6)
    rig.set("h2:mlx5_0", raw_ber=1e-12, rx_power_dbm=2, temperature_celsius=30)
    rig.set("h3:mlx5_0", **WEAK)
    rig.set_link("h3:mlx5_0", speed_gbps=800)
    assert watched(rig) == ()


def test_the_daemon_s_watch_list_fits_in_the_background():
    rig, watch_list = fleet(), WatchList(rules().outlier)
    rig.set("h3:mlx5_1", **WEAK)
    watch_list.offer(rig.step(8).snapshot)
    (outlier,) = until(lambda: watch_list.outliers, "the fit")
    assert str(rig.snapshot.wiring.ports[outlier.port]) == "h3:mlx5_1"


@pytest.mark.parametrize(("together", "listed"), [(True, 0), (False, 1)])
def test_two_poor_measures_are_excused_where_they_go_together_throughout(together, listed):
    rig, draw = Rig(hosts=32, interval=300), random.Random(0)
    for name in rig.peer:
        heat, errors = (3.2, 3.2) if name == "h3:mlx5_1" else (draw.gauss(0, 1), draw.gauss(0, 1))
        errors = heat if together else errors
        rig.set(name, temperature_celsius=45 + 4 * heat, raw_ber=10 ** (-9 + 0.5 * errors))
    assert sum("h3:mlx5_1" in names(each.ports) for each in watched(rig)) == listed


@pytest.mark.parametrize("measures", range(1, 6))
def test_the_chance_of_lying_further_out_is_chi_squared(measures):
    squared = np.array([0, 0.5, 13, 21, 90, 5000])
    assert chance_beyond(squared, measures) == pytest.approx(chdtrc(measures, squared), 1e-9, 0)
