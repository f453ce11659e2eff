"""Which candidates go on from the heats to the final."""

from kgen.tune.search import finalists


def test_only_close_candidates_race_again():
    heats = {"slow": (2.0, 2.0), "uneven": (0.5, 2.1), "best": (1.0, 1.0)}
    assert list(finalists(heats)) == ["best", "uneven"]


def test_at_most_four_race_again():
    assert list(finalists({rank: (100.0 + rank,) for rank in range(6)})) == [0, 1, 2, 3]


def test_no_candidates_give_no_final():
    assert finalists({}) == {}
