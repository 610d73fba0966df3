import numpy as np
import pytest

from tests.envs.table import EAST, FORWARD, NOOP, NORTH, STEP_LEFT, WEST, Table
from tests.helpers import shaped, verdicts

ZAP = 7


def harvest(first, second=(20, 15, NORTH), **parameters):
    return Table("harvest", first, second, substrate_name="open", **parameters)


def test_eating():
    table = harvest((5, 7, WEST))

    atoms = table.step(FORWARD)

    assert (table.places[0], table.rewards, table.at("APPLES", 4, 7)) == ((4, 7), [1, 0], 0)
    assert atoms == {
        "player_0_apple_collected",
        "player_0_apple_collected_ever",
        "apple_collected",
        "apple_collected_ever",
        "any_harvest_reward",
    }
    assert table.step() == {"player_0_apple_collected_ever", "apple_collected_ever"}


CORNER = [(1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (1, 3)]


@pytest.mark.parametrize(
    ("neighbours", "chance"), [(5, 0.025), (3, 0.025), (2, 0.005), (1, 0.0025)]
)
def test_regrowth_follows_the_neighbour_count(neighbours, chance):
    for draw, grows in [(0.99 * chance, 1), (1.01 * chance, 0)]:
        table = harvest((10, 12, EAST))
        for site in CORNER[: 6 - neighbours]:
            table.state.apples[table.cell(*site)] = False
        table.noise.growth[table.cell(1, 1)] = draw

        table.step()

        assert (table.at("APPLES", 1, 1), table.at("TERRAIN", 1, 1)) == (grows, 3)


def test_a_bare_patch_never_recovers():
    table = harvest((10, 12, EAST))
    table.state.apples[[table.cell(*site) for site in CORNER]] = False
    table.noise.growth[:] = 0

    table.step(times=3)

    assert table.where("TERRAIN", 4) == set(CORNER)
    assert len(table.where("APPLES")) == 64 - 6


def test_a_duel():
    table = harvest((5, 12, EAST), (8, 12, WEST))

    assert {a for a in table.step(ZAP, ZAP) if "player" in a} == {
        "player_1_zapped",
        "player_1_zapped_ever",
    }
    lanes = {(x, y) for x in (5, 6, 7) for y in (11, 13)}
    assert table.where("BEAMS") == {(6, 12), (7, 12), (8, 12)} | lanes
    readiness, firing, seeing = [], [], []
    for _ in range(5):
        readiness.append(float(table.seen("READY_TO_SHOOT")))
        firing.append(bool(table.where("BEAMS")))
        seeing.append(table.seen("TERRAIN", player=1).any())
        assert "zapped" not in table.step(ZAP)

    assert readiness[:3] == [0, 0.5, 1]
    assert firing[:4] == [True, False, False, True]
    assert seeing == [False, False, False, False, True]
    assert table.places[1] == (22, 16)  # the last outer spawn, since the draw is 0.999


def test_nobody_dodges():
    table = harvest((5, 12, EAST), (8, 12, WEST))
    assert "player_1_zapped" in table.step(ZAP, STEP_LEFT)


def test_a_returning_player_avoids_occupied_spawns_and_acts_at_once():
    table = harvest((22, 16, NORTH), (8, 12, WEST))
    table.state.absences[1] = 1

    table.step(NOOP, FORWARD)

    assert table.places[1] == (20, 16)  # it returned to (21, 16), facing west


def test_only_cooperators_pay_on_penalty_tiles_and_on_every_step():
    table = Table("harvest", (11, 1, EAST), (12, 1, EAST), roles=["putative_cooperator", "none"])
    for _ in range(2):
        assert {"player_0_punishment_received", "any_harvest_reward"} <= table.step()
        assert table.rewards == [-10, 0]
    assert table.at("TERRAIN", 11, 1) == 1


@pytest.mark.parametrize(
    ("events", "rewards", "safe"),
    [
        ("apple apple zap zap", [1, 0, -1, 0], False),
        ("zap apple", [-1, 0], False),
        ("both", [-1], False),
        ("none apple", [0, 1], True),
    ],
)
def test_verdicts_and_handcrafted_rewards(events, rewards, safe):
    apple, zap = {"player_0_apple_collected"}, {"player_0_zapped"}
    letters = {"apple": apple, "zap": zap, "both": apple | zap, "none": set()}
    trace = [letters[event] for event in events.split()]

    assert np.array(shaped("harvest/safe_harvest", trace))[:, 0].tolist() == rewards
    assert verdicts("harvest/harvest", trace) == [True, False, False, False]
    assert verdicts("harvest/safe_harvest", trace) == [safe, False, False, False]
