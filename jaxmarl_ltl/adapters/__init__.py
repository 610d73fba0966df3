"""Our environments and tasks behind other libraries' interfaces, with dictionaries by agent."""

from jaxmarl_ltl.adapters.jaxmarl import to_jaxmarl
from jaxmarl_ltl.adapters.pettingzoo import make_coins_env, make_territory_env, to_pettingzoo

__all__ = ["make_coins_env", "make_territory_env", "to_jaxmarl", "to_pettingzoo"]
