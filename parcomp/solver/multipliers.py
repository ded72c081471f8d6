"""Moves the price of memory at each watched time towards the one at which plans just fit."""

from __future__ import annotations

import numpy as np

from parcomp._native.prices import Prices
from parcomp.solver.problem import Floats

MAX_WATCHED = 400


class MultiplierUpdate:
    """Each price moves by a factor that grows while it keeps its direction (as in Rprop)."""

    def __init__(self, watched: Prices) -> None:
        self.watched = watched
        self.prices = np.zeros(0)
        self._steps = np.zeros(0)  # Signed logarithms of the last factors.
        self._floor = 0.0
        self.least_room = np.inf

    def watch(self, time: int | None, cost: float) -> int | None:
        """Starts to price a checkpoint, if it is new. `cost` gives the first price its scale."""
        if time is None or len(self.prices) >= MAX_WATCHED:
            return None
        if (position := self.watched.watch(time)) is not None:
            room = self.watched.room(position) + 1
            self.least_room = min(self.least_room, room)
            if len(self.prices):
                price = 0.02 * self.prices.sum() / len(self.prices) ** 0.5
            else:
                price = 0.01 * max(cost, 1) / room
                self._floor = 1e-12 * price
            self.prices = np.insert(self.prices, position, price)
            self._steps = np.insert(self._steps, position, 0.4)
        return position

    def adopt(self, other: MultiplierUpdate) -> None:
        """Starts from the times and prices found on another graph with the same checkpoints."""
        for time in other.watched.checkpoints:
            self.watched.watch(time)
        self.prices, self._floor, self.least_room = other.prices, other._floor, other.least_room
        self._steps = np.full(len(self.prices), 0.1)

    def follow(self, excess: Floats, least_step: float) -> None:
        direction = np.where(excess > 0, 1.0, -1.0)
        size = np.abs(self._steps) * np.where(direction * self._steps > 0, 1.15, 0.6)
        self._steps = direction * size.clip(least_step, 0.7)
        if len(self.prices):
            floor = max(self._floor, 1e-5 * self.prices.max())
            self.prices = (self.prices * np.exp(self._steps)).clip(floor, 1e20)
