from fabwatch.util.tasks import Backoff


def test_delays_double_up_to_the_limit_and_start_again_after_a_reset():
    backoff = Backoff(1, 6)
    assert [backoff.next_delay() for _ in range(5)] == [1, 2, 4, 6, 6]
    backoff.reset()
    assert backoff.next_delay() == 1


def test_jitter_spreads_delays_below_the_limit():
    backoff = Backoff(8, 8, jitter=0.75)
    delays = {backoff.next_delay() for _ in range(100)}
    assert len(delays) > 1
    assert min(delays) >= 2
    assert max(delays) <= 8
