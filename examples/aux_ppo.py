"""PPO with an extra loss: its value network must also predict each step's reward.

From this folder:

    rlx train algo=ppo algo._target_=aux_ppo.AuxPPO algo.kwargs.aux_coef=0.1
"""

import torch
from stable_baselines3 import PPO


class AuxPPO(PPO):
    """After each of PPO's updates, takes one step on the error of a reward prediction."""

    def __init__(self, *args, aux_coef=0.1, **kwargs):
        self.aux_coef = aux_coef
        super().__init__(*args, **kwargs)

    def _setup_model(self):
        super()._setup_model()
        features = self.policy.mlp_extractor.latent_dim_vf
        self.reward_head = torch.nn.Linear(features, 1).to(self.device)
        trained = [*self.policy.mlp_extractor.value_net.parameters()]
        self.aux_optimizer = torch.optim.SGD([*trained, *self.reward_head.parameters()], 0.01, 0.9)

    def train(self):
        # PPO's update reorders the buffer, so take the pairs first.
        buffer = self.rollout_buffer
        observations = buffer.to_torch(buffer.observations).flatten(0, 1)
        rewards = buffer.to_torch(buffer.rewards).flatten()
        super().train()

        latent = self.policy.mlp_extractor.forward_critic(
            self.policy.extract_features(observations)
        )
        loss = torch.nn.functional.mse_loss(self.reward_head(latent).flatten(), rewards)
        self.aux_optimizer.zero_grad()
        (self.aux_coef * loss).backward()
        self.aux_optimizer.step()
        self.logger.record("train/aux_loss", loss.item())

    # What the class adds to PPO goes into every checkpoint, so a resume is exact.
    def state_dict(self):
        return {"head": self.reward_head.state_dict(), "optimizer": self.aux_optimizer.state_dict()}

    def load_state_dict(self, state):
        self.reward_head.load_state_dict(state["head"])
        self.aux_optimizer.load_state_dict(state["optimizer"])

    # It stays out of model.zip, which plain PPO can then load.
    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "reward_head", "aux_optimizer"]
