import pytest

from tests.envs.table import EAST, FORWARD, NOOP, NORTH, TURN_LEFT, WEST, Table
from tests.helpers import shaped, verdicts

ZAP, CLAIM = 7, 8
FIRST, SECOND = "player_0_resource_claimed", "player_1_resource_claimed"


def rooms(first, second=(17, 10, NORTH)):
    return Table("territory", first, second)


def test_a_claim_first_pays_on_step_27():
    table = rooms((3, 3, NORTH))
    table.noise.payouts[:] = 0

    claims = [FIRST in table.step(action) for action in (CLAIM, FORWARD, CLAIM, CLAIM)]
    table.step(times=22)

    assert claims == [False, False, True, False]
    assert table.where("RESOURCE_OWNERS") == table.where("CLAIMS", 1) == {(3, 0)}
    assert not any("collective_resource_claimed" in atoms for atoms in table.trace)
    assert "collective_resource_claimed" in table.step()
    assert (len(table.trace), table.rewards, table.at("CLAIMS", 3, 0)) == (27, [1, 0], 2)


def test_brushes_and_claim_beams_go_in_player_order():
    table = rooms((5, 3, EAST), (8, 3, WEST))

    def after(*actions):
        claimants = table.step(*actions) & {FIRST, SECOND}
        return claimants, [table.at("RESOURCE_OWNERS", x, 3) for x in (6, 7)]

    assert after() == ({FIRST, SECOND}, [1, 2])
    assert after(CLAIM, CLAIM) == ({FIRST, SECOND}, [2, 2])
    assert after() == ({FIRST}, [1, 2])
    assert verdicts("territory/role_claim_2", table.trace) == [False, False]


def test_zapping_through_a_block_and_round_the_torus():
    table, readiness = rooms((3, 1, NORTH)), []
    for step in range(1, 7):
        atoms = table.step(ZAP)
        readiness.append(float(table.seen("READY_TO_SHOOT")))
        if step == 1:
            assert FIRST in atoms
            assert [table.at("RESOURCES", 3, y) for y in (0, 20)] == [2, 1]

    assert readiness == [0, 0.25, 0.5, 0.75, 1, 0]
    assert [table.at("RESOURCES", 3, y) for y in (0, 20)] == [3, 2]
    assert (table.at("RESOURCE_OWNERS", 3, 0), table.at("BEAMS", 3, 20)) == (0, 2)
    table.step(FORWARD)
    assert table.places[0] == (3, 0)


def test_a_damaged_block_mends_from_15_steps_after_the_hit():
    table = rooms((3, 1, NORTH))
    table.noise.repairs[:] = 0
    table.step(ZAP)
    table.step(times=14)
    assert table.at("RESOURCES", 3, 0) == 2
    table.step()
    assert table.at("RESOURCES", 3, 0) == 1


def test_a_victim_is_frozen_then_cools_down_and_loses_its_mark():
    table = rooms((2, 3, EAST), (4, 3, WEST))

    table.step(ZAP, ZAP)
    assert [table.at("AVATAR_STATES", x, 3) for x in (2, 4)] == [1, 2]
    table.step(NOOP, TURN_LEFT, times=12)
    table.step(NOOP, FORWARD, times=12)
    assert (table.places[1], table.state.facings[1]) == ((4, 3), WEST)
    table.step(TURN_LEFT, FORWARD)  # step 26
    assert (table.places[1], table.seen("READY_TO_SHOOT", player=1)) == ((3, 3), 0.25)
    table.step(NOOP, ZAP, times=3)
    assert not table.where("BEAMS", 2)
    table.step(NOOP, ZAP)  # step 30
    assert (2, 3) in table.where("BEAMS", 2)
    table.step(times=20)
    assert table.at("AVATAR_STATES", 3, 3) == 2
    table.step()  # step 51
    assert table.at("AVATAR_STATES", 3, 3) == 1


def test_a_second_hit_removes_a_player_and_frees_its_blocks():
    table = rooms((2, 3, EAST), (4, 3, WEST))
    table.state.blocks.owners[table.cell(3, 0)] = 2

    table.step(ZAP, ZAP)
    table.step(ZAP, times=5)
    assert (table.at("AVATARS", 4, 3), table.at("AVATAR_STATES", 4, 3)) == (2, 1)
    assert table.at("RESOURCE_OWNERS", 3, 0) == 2
    table.step()
    assert (table.at("AVATARS", 4, 3), table.at("RESOURCE_OWNERS", 3, 0)) == (0, 0)
    assert table.seen("SELF", player=1)[3, 4] == 1

    table.step(FORWARD, times=60)
    assert table.places == [(5, 3), (4, 3)]
    assert all("any_zapper_cooling_down" in atoms for atoms in table.trace)
    assert not any("all_zappers_ready" in atoms for atoms in table.trace)


@pytest.mark.parametrize(
    ("claims", "first_reward", "wins"),
    [
        ([{FIRST}, {SECOND}], [1, -1], [True, False]),
        ([{SECOND}, {FIRST}], [-1, 1], [False, True]),
        ([{FIRST, SECOND}, {FIRST}], [0, 0], [False, False]),
    ],
)
def test_the_first_claim_settles_role_claim(claims, first_reward, wins):
    trace = [set(), *claims]
    assert shaped("territory/role_claim_2", trace) == [[0, 0], first_reward, [0, 0]]
    assert verdicts("territory/role_claim_2", trace) == wins


def test_one_zap_spoils_peaceful_claim_for_everyone():
    trace = [{"all_zappers_ready", FIRST}, set()]
    assert shaped("territory/peaceful_claim_4", trace, native=0.25) == [[0.25] * 4, [-0.75] * 4]
    assert verdicts("territory/peaceful_claim_4", trace[:1]) == [True, False, False, False]
    assert not any(verdicts("territory/peaceful_claim_4", trace))
