"""Scalar versions of the games, written from the rules without sight of the fast ones."""

from jaxmarl_ltl.reference.games.base import ScalarGame
from jaxmarl_ltl.reference.games.chemistry import Chemistry
from jaxmarl_ltl.reference.games.coins import Coins
from jaxmarl_ltl.reference.games.gift_refinements import GiftRefinements
from jaxmarl_ltl.reference.games.harvest import Harvest
from jaxmarl_ltl.reference.games.pursuit import Pursuit
from jaxmarl_ltl.reference.games.stag_hunt import StagHunt
from jaxmarl_ltl.reference.games.territory import Territory

GAMES: dict[str, type[ScalarGame]] = {
    "coins": Coins,
    "stag_hunt": StagHunt,
    "pursuit": Pursuit,
    "territory": Territory,
    "harvest": Harvest,
    "chemistry": Chemistry,
    "gift_refinements": GiftRefinements,
}
