"""OpenSpiel's Leduc poker as a player of pgx's sees it, so that such a player's exploitability is known."""

from typing import Any

import numpy as np

from hpcrl.games import spiel
from hpcrl.spaces.spec import MASK, Spec

ENV_ID = "pgx/leduc_holdem"
_STACK = 100  # each player's money before the ante, in OpenSpiel
_PUBLIC_CARD, _OWN_CHIPS, _OTHERS_CHIPS, _SIZE = 3, 6, 20, 34  # places in pgx's observation


class PgxLeduc(spiel.SpielGame):
    """The two have the same rules. pgx shows the chips but not the bets that led to them."""

    policy_options = (2, 0, 1)  # of OpenSpiel's fold, call and raise

    def __init__(self, spec: Spec) -> None:
        super().__init__(spiel.load("leduc_poker", {}))
        self.spec = spec

    def observation(self, state: Any, seat: int) -> dict[str, Any]:
        seen = np.zeros(_SIZE, np.float32)
        seen[state.private_card(seat) // 2] = 1  # each rank has two cards
        if state.round() == 2:
            seen[_PUBLIC_CARD + state.public_card() // 2] = 1
        chips = [_STACK - round(money) for money in state.money()]
        seen[[_OWN_CHIPS + chips[seat], _OTHERS_CHIPS + chips[1 - seat]]] = 1
        mask = np.zeros(len(self.policy_options), np.uint8)
        mask[[self.policy_options[action] for action in state.legal_actions(seat)]] = 1
        return {"observation": seen, "seat": seat, MASK: mask}
