"""A tensor env: thousands of flat drones learn to hover at the origin, in a wind that they cannot sense."""

import torch
from gymnasium import spaces

STEP_SECONDS, GRAVITY, REACH = 0.05, 9.81, 3.0


class Hover:
    """A step pays up to 1, for standing still at the origin. Flying out of reach ends an episode."""

    single_action_space = spaces.Box(-1, 1, (2,))  # the thrusts of the left and right rotors
    single_observation_space = spaces.Dict(
        policy=spaces.Box(-torch.inf, torch.inf, (7,)),
        critic=spaces.Box(-torch.inf, torch.inf, (1,)),  # the wind, which the actor never sees
    )

    def __init__(self, num_envs: int, device: str, episode_steps: int = 200) -> None:
        self.num_envs, self.device, self.episode_steps = num_envs, device, episode_steps
        self.wind_limit = 1.0  # in m/s^2
        self.generator = torch.Generator(device)

    def reset(self, seed: int | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self._first_state()
        return self._observation(), {}

    def step(self, action: torch.Tensor) -> tuple[dict, torch.Tensor, torch.Tensor, torch.Tensor, dict]:
        x, z, angle, vx, vz, spin, wind, steps = self.state.unbind(1)
        thrust, torque = GRAVITY * (1 + action.mean(1)), 10 * (action[:, 1] - action[:, 0])
        vx = vx + STEP_SECONDS * (wind - thrust * angle.sin() - 0.2 * vx)
        vz = vz + STEP_SECONDS * (thrust * angle.cos() - GRAVITY - 0.2 * vz)
        spin = spin + STEP_SECONDS * (torque - 2 * spin)
        x, z, angle = x + STEP_SECONDS * vx, z + STEP_SECONDS * vz, angle + STEP_SECONDS * spin
        distance = torch.hypot(x, z)
        reward = (-distance - 0.1 * spin.abs()).exp()
        terminated, truncated = distance > REACH, steps + 1 >= self.episode_steps
        # `where` restarts the finished envs without making a GPU wait, as indexing by a mask would.
        state = torch.stack([x, z, angle, vx, vz, spin, wind, steps + 1], 1)
        self.state = torch.where((terminated | truncated)[:, None], self._first_state(), state)
        return self._observation(), reward, terminated, truncated, {"success": distance < 0.2}

    def stagger(self) -> None:
        """Gives each episode a random age, so that in training they do not all time out together."""
        self.state[:, -1].random_(self.episode_steps, generator=self.generator)

    def _first_state(self) -> torch.Tensor:
        """Returns x, z, angle, their speeds, the wind and the step count, [num_envs, 8]."""
        x, z, angle, wind = 2 * torch.rand(4, self.num_envs, generator=self.generator, device=self.device) - 1
        zero = torch.zeros_like(x)
        return torch.stack([x, z, 0.5 * angle, zero, zero, zero, self.wind_limit * wind, zero], 1)

    def _observation(self) -> dict[str, torch.Tensor]:
        position, angle, speeds, wind, _ = self.state.split([2, 1, 3, 1, 1], 1)
        return {"policy": torch.cat([position, angle.sin(), angle.cos(), speeds], 1), "critic": wind}
