import pytest

from tests.envs.table import EAST, FORWARD, NOOP, SOUTH, TURN_RIGHT, WEST, Table
from tests.helpers import verdicts

GIFT, CONSUME = 7, 8


def holding(first, second, second_place=(5, 1, WEST)):
    table = Table("gift_refinements", (3, 1, EAST), second_place)
    table.state.inventories[:] = first, second
    return table


def held(table):
    return [tuple(table.seen("INVENTORY", player).tolist()) for player in (0, 1)]


def test_refining_back_and_forth_and_consuming_while_receiving():
    table = holding((1, 0, 0), (1, 0, 0), second_place=(5, 2, SOUTH))

    atoms = table.step(GIFT, 2)  # the second player steps back into the beam
    assert (held(table), table.rewards) == ([(0, 0, 0), (1, 5, 0)], [0, 0])
    assert {"player_0_gift_given", "player_1_refined_gift_received"} <= atoms
    assert table.where("BEAMS") == {(4, 1), (5, 1)}

    table.step(NOOP, TURN_RIGHT)
    table.step(NOOP, GIFT)
    assert held(table) == [(0, 0, 5), (1, 4, 0)]

    readiness = [float(table.seen("READY_TO_SHOOT", player=1))]
    for _ in range(2):
        assert "gift_given" not in table.step(NOOP, GIFT)
        readiness.append(float(table.seen("READY_TO_SHOOT", player=1)))
    assert readiness == pytest.approx([0, 1 / 3, 2 / 3])
    assert not any(verdicts("gift_refinements/refined_then_consume", table.trace))
    table.step(CONSUME, GIFT)
    assert (held(table), table.rewards) == ([(0, 0, 5), (1, 3, 0)], [5, 0])
    assert verdicts("gift_refinements/refined_then_consume", table.trace)[:2] == [True, False]
    assert verdicts("gift_refinements/consume", table.trace)[:2] == [True, False]
    assert all(verdicts("gift_refinements/team_consume", table.trace))


@pytest.mark.parametrize(
    ("before", "after", "refining"),
    [
        pytest.param([(1, 0, 0), (0, 13, 0)], [(0, 0, 0), (0, 15, 0)], True, id="capacity"),
        pytest.param([(2, 0, 1), (0, 0, 0)], [(2, 0, 0), (0, 0, 1)], False, id="finest"),
    ],
)
def test_limits(before, after, refining):
    table = holding(*before)
    atoms = table.step(GIFT)
    assert held(table) == after
    assert "player_1_gift_received" in atoms
    assert ("player_1_refined_gift_received" in atoms) == refining


def test_nothing_to_give_and_nothing_to_consume():
    table = holding((0, 0, 0), (0, 0, 0))
    assert table.step(GIFT) == set()
    assert (table.seen("READY_TO_SHOOT"), table.where("BEAMS")) == (0, {(4, 1), (5, 1)})
    assert (table.step(CONSUME), table.rewards) == (set(), [0, 0])


def test_a_gift_can_be_passed_back_within_the_step():
    table = holding((1, 0, 0), (0, 0, 0))
    table.step(GIFT, GIFT)
    assert held(table) == [(0, 0, 5), (0, 4, 0)]


def test_tokens_grow_before_moves_and_not_under_players():
    table = holding((15, 0, 0), (0, 0, 0))
    table.noise.growth[:] = 0

    atoms = table.step(FORWARD)

    assert {a for a in atoms if "player" in a and "ever" not in a} == {"player_0_token_collected"}
    assert held(table) == [(15, 0, 0), (0, 0, 0)]
    assert table.where("TERRAIN", 4) - table.where("TOKENS") == {(3, 1), (4, 1), (5, 1)}
    assert len(table.where("TOKENS")) == 538 - 3
