"""Puts the task files inside the wheel. An editable install reads the checkout's instead."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeTasks(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"]["envs"] = "jaxmarl_ltl/_tasks"
