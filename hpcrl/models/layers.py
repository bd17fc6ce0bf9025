"""What lies between an encoder and a head: dense layers and the LSTM."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig

_WIDE = 500_000  # weights
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)


class Memory(NamedTuple):
    """Tells a recurrent network that its N inputs are B sequences, one after another."""

    state: Tensor  # [B, state_size], before each sequence's first step
    starts: np.ndarray | None = None  # [B, N / B]: the steps that begin an episode. None: one step, no start.
    burn_in: int = 0  # no gradient flows back into so many first steps


class WideLinear(nn.Linear):
    """On an x86 CPU in float32 it uses oneDNN, which on AMD's is twice as fast as torch's default, MKL."""

    def forward(self, features: Tensor) -> Tensor:
        is_plain = (
            features.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
        )
        if _HAS_ONEDNN and is_plain:
            return super().forward(features.to_mkldnn()).to_dense()
        return super().forward(features)


class OutputLinear(nn.Linear):
    """Computes in float32 under autocast too. bf16 has 8 bits, so a value of 300 would move in steps of 2."""

    def forward(self, features: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(features.device.type):
            return super().forward(features)
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float())


def dense(widths: Sequence[int], activation: str) -> list[nn.Module]:
    """`widths` begins with that of the input."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layer = WideLinear if inputs * outputs >= _WIDE else nn.Linear
        layers += [layer(inputs, outputs), nn.Tanh() if activation == "tanh" else nn.ReLU()]
    return layers


class Trunk(nn.Module):
    """The dense layers and, in a recurrent model, the LSTM."""

    def __init__(self, inputs: int, hidden: Sequence[int], activation: str, config: ModelConfig) -> None:
        """`hidden` and `activation` are the defaults, which the config's own replace."""
        super().__init__()
        self._config, self._activation = config, config.activation or activation
        widths = [inputs, *(hidden if config.hidden is None else config.hidden)]
        self.layers = nn.Sequential(*dense(widths, self._activation))
        self.lstm = nn.LSTMCell(widths[-1], config.lstm_size or widths[-1]) if config.recurrent else None
        self.size = self.lstm.hidden_size if self.lstm else widths[-1]
        self.state_size = 2 * self.size if self.lstm else 0

    def head(self, outputs: int, *, of_value: bool = False) -> nn.Sequential:
        """A new head for these features."""
        own = self._config.value_head_hidden if of_value else None
        widths = [self.size, *(self._config.head_hidden if own is None else own)]
        return nn.Sequential(*dense(widths, self._activation), OutputLinear(widths[-1], outputs))

    def forward(self, features: Tensor, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        """The features [N, size], and the state after each sequence."""
        features = self.layers(features)
        if self.lstm is None:
            return features, memory.state if memory else None
        assert memory, "a recurrent network needs the memory of its inputs"
        # A loop over the cell, as torch's whole-sequence LSTM cannot forget in the middle of a sequence.
        hidden, cell = memory.state.chunk(2, 1)
        starts, outputs = memory.starts, []
        kept = None if starts is None else torch.from_numpy(~starts.T[..., None]).to(hidden)
        steps = [features] if starts is None else features.unflatten(0, starts.shape).unbind(1)
        for t, inputs in enumerate(steps):
            if starts is not None and kept is not None and starts[:, t].any():
                hidden, cell = hidden * kept[t], cell * kept[t]
            hidden, cell = self.lstm(inputs, (hidden, cell))
            if t < memory.burn_in:
                hidden, cell = hidden.detach(), cell.detach()
            outputs.append(hidden)
        return torch.stack(outputs, 1).flatten(0, 1), torch.cat([hidden, cell], 1).float()
