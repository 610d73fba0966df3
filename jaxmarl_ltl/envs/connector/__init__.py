"""Connector."""

from jaxmarl_ltl.envs.connector.env import Connector

__all__ = ["Connector"]
