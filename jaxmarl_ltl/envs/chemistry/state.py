"""The data of a Chemistry episode. The slots are the cells, followed by the players' vesicles."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt8

EVENTS = ("food_metabolized", "xy_metabolized")
NO_REACTION = -1
MAX_AGE = 2  # no rule tells older contents apart
MAX_REACTANTS = 4


@struct.dataclass
class ChemistryState:
    compounds: UInt8[Array, "slots"]
    products: UInt8[Array, "slots"]  # what an activated slot turns into; 0 elsewhere
    ages: UInt8[Array, "slots"]  # this step minus that of the last write, up to `MAX_AGE`
    reacting: Int[Array, "agents"]  # the reaction that activated the vesicle, by number
    finished: Int[Array, "agents"]  # the one whose product has just appeared, and pays next
    cells: Int[Array, "agents"]
    facings: Int[Array, "agents"]
    cooldowns: Int[Array, "agents"]
    ever: Bool[Array, "events agents"]  # which of `EVENTS` have happened to whom
    step: Int[Array, ""]


@struct.dataclass
class ChemistryNoise:
    """Uniform draws, for each slot as an initiator.

    It tries to react if `attempts` is below its chance. Initiators go by rising `turns`, then by
    slot. Each other draw picks the option of rank ⌊draw × how many there are⌋: `reactions` among
    the feasible ones in table order, and `reactants[k]` among the free cells in range that hold
    the k-th reactant, in reading order, or failing those among the vesicles, in player order.
    """

    attempts: Float[Array, "slots"]
    turns: Float[Array, "slots"]
    reactions: Float[Array, "slots"]
    reactants: Float[Array, "slots reactants"]
    ending: Float[Array, ""]
