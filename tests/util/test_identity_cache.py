from fabwatch.util.identity import Cache


def test_results_last_until_an_object_is_replaced_or_most_are_unused():
    cache, wiring = Cache(), [1]
    cache.renew(1000, wiring)
    cache |= dict.fromkeys(range(1000), "kept")
    cache.renew(1000, wiring)
    assert len(cache) == 1000
    cache.renew(10, wiring)
    assert not cache
    cache[1] = "old"
    cache.renew(10, [1])
    assert not cache
