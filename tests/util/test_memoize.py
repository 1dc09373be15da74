import weakref

from fabwatch.util.memoize import memoized


class Squares:
    def __init__(self):
        self.computed = []

    @memoized
    def square(self, number):
        self.computed.append(number)
        return number**2


def test_each_result_is_computed_once():
    squares = Squares()
    assert [squares.square(x) for x in (2, 3, 2)] == [4, 9, 4]
    assert squares.computed == [2, 3]


def test_objects_do_not_share_results():
    one, other = Squares(), Squares()
    one.square(2)
    other.square(2)
    assert other.computed == [2]


def test_the_cache_does_not_keep_its_object_alive():
    squares = Squares()
    squares.square(2)
    reference = weakref.ref(squares)
    del squares
    assert reference() is None
