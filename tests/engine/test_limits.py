import numpy as np
import pytest

from fabwatch.engine.common.limits import error_limits
from fabwatch.engine.ingest.port_index import PortIndex
from fabwatch.model.rules.by_link import LinkRules
from fabwatch.model.topology import Link, Medium, Port, Topology
from tests.support.rig import Rig, names, rules

NAN = np.nan


def limit(gbps, lanes, medium, measure):
    index = PortIndex()
    index.learn_plan(Topology((), (Link(Port("a", "1"), Port("b", "1"), medium=medium),)))
    columns = np.float32([gbps] * 2), np.float32([lanes] * 2)
    return error_limits(LinkRules(rules()), index.wiring(), *columns, measure, np.array([1]))[0]


@pytest.mark.parametrize("name", rules().technology)
def test_a_lane_has_its_technologys_limits_from_its_first_speed(name):
    own = rules().technology[name]
    gbps = 4 * max(own.lane_gbps, 1)
    assert limit(gbps, 4, Medium.COPPER, "raw") == np.float32(own.raw_copper)
    assert limit(gbps, 4, Medium.OPTICAL, "raw") == np.float32(own.raw_optical)
    assert limit(gbps, 4, Medium.COHERENT, "raw") == np.float32(rules().coherent.raw)
    assert limit(gbps, 4, None, "symbol") == np.float32(own.symbol)


@pytest.mark.parametrize("measure", ["effective", "symbol"])
def test_unknown_lanes_get_the_most_lenient_limit_that_the_speed_allows(measure):
    every = rules().technology.values()
    fast = max(getattr(each, measure) for each in every if each.lane_gbps)
    assert limit(400, NAN, None, measure) == np.float32(fast)
    any_at_all = max(getattr(each, measure) for each in every)
    for gbps in (100, NAN):
        assert limit(gbps, NAN, None, measure) == np.float32(any_at_all)


def test_ethernet_keeps_its_limit_at_both_ends_and_across_a_restart():
    rig = Rig(hosts=2, rails=1)
    rig.rate("h1:mlx5_0", rx_pause_frames=0)
    for name in ("l0:1", "l0:2"):
        rig.rate(name, uncorrected_codewords=2)
    assert names(rig.minutes(10).incident.ports) == {"h1:mlx5_0", "l0:1"}
    rig.silent.add("h1:mlx5_0")
    assert rig.restart().step().open == [("link_errors", "warning")]
    assert rig.pages == [("opened", "link_errors")]
