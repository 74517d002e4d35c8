"""Users' code that keeps tensors on the model's device."""

import os
import time

import gymnasium as gym
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from toy_envs import Toy


class Averaging(A2C):
    """Keeps a running sum on the device, and one on the host."""

    def _setup_model(self):
        super()._setup_model()
        self.sums = {"device": torch.zeros(2, device=self.device), "host": torch.zeros(2)}

    def train(self):
        super().train()
        self.sums["device"] = self.sums["device"] + self.policy.action_net.bias.detach()
        self.sums["host"] = self.sums["host"] + torch.ones(2)

    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "sums"]

    def state_dict(self):
        return self.sums | {"is_from_cpu": self.device.type == "cpu"}

    def load_state_dict(self, state):
        if state.pop("is_from_cpu"):
            state["device"] = state["device"].to(self.device)
        self.sums = state


class Faults(BaseCallback):
    """Indexes out of bounds on the GPU, after which CUDA refuses everything."""

    def _on_step(self):
        if self.num_timesteps == int(os.environ.get("FAULT_AT", -1)):
            device = self.model.device
            torch.zeros(2, device=device)[torch.tensor([5], device=device)].cpu()
        return True

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class ShowsSteps(Faults):
    """Prints where the optimiser counts its steps."""

    def _on_step(self):
        states = self.model.policy.optimizer.state.values()
        print({(state["step"].device.type, state["exp_avg"].device.type) for state in states})
        return True


class HangsOnSecondGpu(Toy):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 35 and torch.cuda.is_initialized() and torch.cuda.current_device() == 1:
            time.sleep(600)
        return super().step(action)


gym.register("HangsOnSecondGpu-v0", HangsOnSecondGpu, disable_env_checker=True)
