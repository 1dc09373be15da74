import pytest

from fabwatch.engine.impact.traffic.workloads import workload_of
from fabwatch.model.topology import Tier
from fabwatch.util.errors import ParseError
from tests.support.rig import HALF, Rig, job, rules, triple

MATCHING = [
    {"profile": "expert-all-to-all", "name": "moe-*", "partition": "big"},
    {"profile": "halo-exchange", "comment": "*cfd*"},
    {"profile": "inference", "label": {"app": "serve*"}},
]


@pytest.mark.parametrize(
    ("known", "profile"),
    [
        ({"title": "moe-7", "partition": "big"}, "expert-all-to-all"),
        ({"title": "moe-7", "partition": "small"}, "default"),
        ({"comment": "a cfd run"}, "halo-exchange"),
        ({"labels": (("app", "server"),)}, "inference"),
        ({"comment": "cfd fabwatch.profile=tensor"}, "tensor-parallel"),
        ({"labels": (("fabwatch.profile", "pipeline-parallel"),)}, "pipeline-parallel"),
        ({"profile": "Data_Parallel", "comment": "cfd"}, "data-parallel"),
        ({"profile": "expert-parallel"}, "expert-all-to-all"),
    ],
)
def test_a_job_gets_its_profile_by_name_or_by_rule(known, profile):
    assert workload_of(rules(workload=MATCHING), job(**known)).name == profile


def test_a_given_share_overrides_the_profile_whose_shares_differ_by_tier():
    given, profiled = (
        workload_of(rules(), job(profile="tensor", comm_share=x)) for x in (0.3, None)
    )
    assert triple(given.comm_share(Tier.SCALE_OUT)) == (0.3, 0.3, 0.3)
    shares = [profiled.comm_share(tier).expected for tier in (Tier.SCALE_UP, Tier.SCALE_OUT)]
    assert shares[0] > shares[1]


def test_a_profile_that_does_not_exist_is_refused_in_the_config_and_named_in_a_job():
    with pytest.raises(ParseError, match="no profile is named 'moe'"):
        rules(workload=[{"profile": "moe"}])
    rig = Rig(jobs=(job(profile="moe"),)).step()
    rig.set_link("h1:mlx5_0", **HALF)
    assert "There is no profile named 'moe'." in rig.step(3).incident.impact.assumptions


def test_inference_replicas_do_not_wait_for_each_other():
    rig = Rig(jobs=(job(profile="inference"),)).step()
    rig.set_link("h1:mlx5_0", **HALF)
    assert rig.step(3).incident.impact.utilization_loss.expected == pytest.approx(1 / 13)
