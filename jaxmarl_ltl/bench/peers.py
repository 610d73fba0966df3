"""Jumanji's counterparts of three safety environments, as workloads to time ours against."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, PRNGKeyArray

from jaxmarl_ltl.bench.workloads import Workload
from jaxmarl_ltl.envs import Environment


def jumanji_workload(name: str, env: Environment) -> Workload | None:
    """Jumanji's "foraging", "connector" or "rware" with the grid, team and step limit of `env`.

    None for any other name, for a configuration that Jumanji cannot match, and without Jumanji.

    The peer runs under its own `AutoResetWrapper`, and has to produce observations, rewards and
    end flags, but not its `extras`. It has no labels and no monitors. What else differs:

    - It has no fixed boards. Where ours is `close_coop`, a reservation board or `queue_conflict`,
      it draws starts with its cheapest generator, so only a random layout on our side compares
      like with like. The wrapper computes a reset on every step of a batch.
    - Its observations are integers and come with an action mask. Connector's is one board for
      the whole team, where ours is a float32 copy for each agent.
    - It keeps its own rule for the food's level, and its own dense reward and walks in Connector.
    - Its warehouse ends an episode when robots collide.
    """
    if name not in _BUILDERS:
        return None
    try:
        importlib.import_module("jumanji")
    except ImportError as error:
        if error.name != "jumanji":  # release 1.1.2 needs dm-tree, and does not declare it
            warnings.warn(f"Jumanji is installed, but cannot be imported: {error}", stacklevel=2)
        return None
    if (peer := _BUILDERS[name](env)) is None:
        return None
    peer = importlib.import_module("jumanji.wrappers").AutoResetWrapper(peer)

    def step(key: PRNGKeyArray, state: Any, actions: Array) -> tuple[Any, Any]:
        state, timestep = peer.step(state, actions)  # its state carries a key of its own
        return state, (timestep.observation, timestep.reward, timestep.last())

    return Workload(lambda key: peer.reset(key)[0], step, env.num_agents, env.num_actions)


def _foraging(env: Any) -> Any:
    from jumanji.environments import LevelBasedForaging
    from jumanji.environments.routing.lbf.generator import RandomGenerator

    side, columns = env.field_size
    sight, top_level = env.sight or side, env.max_player_level
    roomy = (side - 2) ** 2 - env.num_agents > 5  # as its generator demands for one food
    levels_fit = env.min_player_level == 1 and isinstance(top_level, int) and top_level >= 2
    if not (side == columns and roomy and sight <= side and levels_fit):
        return None
    return LevelBasedForaging(
        RandomGenerator(
            grid_size=side,
            num_agents=env.num_agents,
            num_food=env.max_num_food,
            fov=sight,
            max_agent_level=top_level,
            force_coop=env.force_coop,
        ),
        time_limit=env.horizon,
        grid_observation=env.grid_observation,
        normalize_reward=env.normalize_reward,
        penalty=env.penalty,
    )


def _connector(env: Any) -> Any:
    from jumanji.environments import Connector
    from jumanji.environments.routing.connector import generator

    walks = env.generator == "random_walk"
    boards = generator.RandomWalkGenerator if walks else generator.UniformRandomGenerator
    return Connector(boards(env.grid_size, env.num_agents), time_limit=env.horizon)


def _rware(env: Any) -> Any:
    from jumanji.environments import RobotWarehouse
    from jumanji.environments.routing.robot_warehouse.generator import RandomGenerator

    generator = RandomGenerator(
        shelf_rows=env.shelf_rows,
        shelf_columns=env.shelf_columns,
        column_height=env.column_height,
        num_agents=env.num_agents,
        sensor_range=1,
        request_queue_size=env.num_requests,
    )
    return RobotWarehouse(generator, time_limit=env.horizon)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "foraging": _foraging,
    "connector": _connector,
    "rware": _rware,
}
