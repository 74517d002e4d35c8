"""An environment's observations and actions, adapted together."""

from typing import Any

import gymnasium as gym

from rlx.envs.spaces.actions import ActionAdapter
from rlx.envs.spaces.nesting import gymnasiums_own
from rlx.envs.spaces.observations import ObservationAdapter
from rlx.errors import BrokenEnvironment

# The attribute of a model, and so the field of its model.zip, that holds `Adaptation.recipe`.
RECIPE_ATTRIBUTE = "declared_spaces"


class Adaptation:
    """Converts between the spaces that an environment declares and those that the policy has."""

    def __init__(
        self, observation_space: gym.Space[Any], action_space: gym.Space[Any], images: bool
    ) -> None:
        self.observation = ObservationAdapter(observation_space, images=images)
        self.action = ActionAdapter(action_space)
        self.notes = [*self.observation.notes, *self.action.notes]
        self._declared = observation_space, action_space, images

    @property
    def is_needed(self) -> bool:
        """Whether it changes anything."""
        return bool(self.observation.notes) or self.action.is_needed

    @property
    def recipe(self) -> dict[str, Any]:
        """The arguments that make it again. They unpickle with Gymnasium alone."""
        observations, actions, images = self._declared
        return {
            "observation_space": gymnasiums_own(observations),
            "action_space": gymnasiums_own(actions),
            "images": images,
        }


class Adapted(gym.Wrapper[Any, Any, Any, Any]):
    """An environment in the spaces of its policy."""

    def __init__(self, env: gym.Env[Any, Any], adaptation: Adaptation) -> None:
        super().__init__(env)
        self.adaptation = adaptation
        self.observation_space = adaptation.observation.space
        self.action_space = adaptation.action.space

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**keywords)
        return self.adaptation.observation(observation), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(self.adaptation.action(action))
        return self.adaptation.observation(observation), *outcome


def adapt(env: gym.Env[Any, Any], *, images: bool) -> gym.Env[Any, Any]:
    """The environment as SB3 can take it, which is most often the environment itself."""
    for name in "observation_space", "action_space":
        if not isinstance(space := getattr(env, name, None), gym.Space):
            raise BrokenEnvironment(
                f"The environment's {name} is {space!r}. Set self.{name} in __init__, to a space "
                "from gymnasium.spaces, and not from the old gym.spaces."
            )
    adaptation = Adaptation(env.observation_space, env.action_space, images)
    return Adapted(env, adaptation) if adaptation.is_needed else env
