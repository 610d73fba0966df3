"""Pressure Plate: holders keep doors open for a runner."""

from jaxmarl_ltl.envs.pressure_plate.env import PressurePlate

__all__ = ["PressurePlate"]
