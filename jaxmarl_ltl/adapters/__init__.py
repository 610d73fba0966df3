"""Our environments and tasks behind other libraries' interfaces, and JaxMARL's behind ours."""

from jaxmarl_ltl.adapters.from_jaxmarl import FromJaxMARL
from jaxmarl_ltl.adapters.jaxmarl import to_jaxmarl
from jaxmarl_ltl.adapters.pettingzoo import to_pettingzoo

__all__ = ["FromJaxMARL", "to_jaxmarl", "to_pettingzoo"]
