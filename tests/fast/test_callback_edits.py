"""A callback's edits have the same effect on the fast paths as under stock SB3."""

import contextlib
import copy
import functools
import pickle
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from fast.twins import CASES, CHOICES, IMAGES, Case, Wander, state, train
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import ConstantSchedule
from torch import nn

from rlx.agents.rainbow import NoisyLinear
from rlx.algorithms.buffers.frame_buffer import FrameBuffer
from rlx.algorithms.sb3.callbacks import Callbacks

STEPS = 36
EVENTS = "training_start", "rollout_start", "step", "rollout_end"
EDITS = {}
FOLLOWED = set()  # the edits that keep the fast paths


def edit(*, followed=False):
    """Register an edit. It takes the callback, and a number `n` that chooses what to edit."""

    def register(function):
        EDITS[function.__name__] = function
        FOLLOWED.update([function.__name__] if followed else [])
        return function

    return register


def pick(choices, number):
    choices = list(choices)
    return choices[number % len(choices)]


def optimizer_owner(model, number):
    return pick([model.actor, model.critic], number) if hasattr(model, "critic") else model.policy


def optimizer(model, number):
    return optimizer_owner(model, number).optimizer


def trained(model, number):
    return pick(optimizer(model, number).param_groups[0]["params"], number // 2)


def layer(model, number, kind=nn.Linear):
    named = [pair for pair in model.policy.named_modules() if isinstance(pair[1], kind)]
    path, found = pick(named, number)
    parent, _, name = path.rpartition(".")
    return model.policy.get_submodule(parent), name, found


def buffer(model):
    return model.replay_buffer if hasattr(model, "replay_buffer") else model.rollout_buffer


def parts(value):
    return value.values() if isinstance(value, dict) else [value]


@edit()
def clear_state(callback, n):
    optimizer(callback.model, n).state.clear()


@edit()
def replace_averages(callback, n):
    for entries in optimizer(callback.model, n).state.values():
        entries.update({key: value * 4 for key, value in entries.items() if key != "step"})


@edit(followed=True)
def scale_averages(callback, n):
    for entries in optimizer(callback.model, n).state.values():
        for key in entries.keys() - {"step"}:
            entries[key].mul_(4)


@edit()
def restart_one_count(callback, n):
    entries = optimizer(callback.model, n).state.get(trained(callback.model, n), {})
    if "step" in entries:
        entries["step"] *= 0


@edit()
def hook_optimizer(callback, n):
    weights = trained(callback.model, n)
    optimizer(callback.model, n).register_step_post_hook(lambda *_: weights.data.mul_(0.9))


@edit()
def add_weight_decay(callback, n):
    optimizer(callback.model, n).param_groups[0]["weight_decay"] = 0.5


@edit(followed=True)
def raise_epsilon(callback, n):
    optimizer(callback.model, n).param_groups[0]["eps"] = 0.1


@edit()
def split_groups(callback, n):
    chosen = optimizer(callback.model, n)
    if len(chosen.param_groups) == 1:
        chosen.add_param_group({"params": [chosen.param_groups[0]["params"].pop()], "eps": 1.0})


@edit()
def new_optimizer(callback, n):
    owner = optimizer_owner(callback.model, n)
    weights = owner.optimizer.param_groups[0]["params"]
    owner.optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.5)


@edit()
def schedule_with_torch(callback, n):
    torch.optim.lr_scheduler.ConstantLR(optimizer(callback.model, n), factor=0.1)
    callback.model._update_learning_rate = lambda optimizers: None


@edit(followed=True)
def set_hyperparameter(callback, n):
    values = {"gamma": 0.5, "vf_coef": 2.0, "max_grad_norm": 0.01, "tau": 0.5, "batch_size": 6}
    values |= {"n_epochs": 1, "gradient_steps": 2, "policy_delay": 1, "target_entropy": 3.0}
    values |= {"lr_schedule": ConstantSchedule(2e-4), "clip_range": lambda _: 0.3}
    values |= {"target_kl": 1e-9, "target_update_interval": 3, "target_policy_noise": 1.0}
    name = pick([name for name in values if hasattr(callback.model, name)], n)
    setattr(callback.model, name, values[name])


@edit(followed=True)
def add_attribute(callback, n):
    callback.model.note = callback.model.policy.note = n


@edit()
def wrap_train(callback, n):
    original = callback.model.train

    def twice(*arguments, **keywords):
        original(*arguments, **keywords)
        original(*arguments, **keywords)

    if "train" not in vars(callback.model):
        callback.model.train = twice


@edit()
def replace_train_in_class(callback, n):
    callback.patches.enter_context(
        mock.patch.object(type(callback.model), "train", lambda *_, **__: None)
    )


@edit()
def replace_forward_in_class(callback, n):
    activation = type(layer(callback.model, n, nn.ReLU | nn.Tanh)[2])
    callback.patches.enter_context(mock.patch.object(activation, "forward", lambda _, x: x.sin()))


@edit()
def replace_clipping(callback, n):
    callback.patches.enter_context(mock.patch("torch.nn.utils.clip_grad_norm_", lambda *_: None))


@edit()
def change_class(callback, n):
    callback.model.__class__ = type(
        "Idle", (type(callback.model),), {"train": lambda *_, **__: None}
    )


@edit()
def hook_layer(callback, n):
    layer(callback.model, n)[2].register_forward_hook(lambda module, inputs, outputs: outputs * 0.5)


@edit()
def hook_all_layers(callback, n):
    register = nn.modules.module.register_module_forward_hook
    callback.patches.enter_context(register(lambda m, _, y: y * 0.9 if type(m) is nn.Linear else y))


@edit()
def hook_gradient(callback, n):
    if (weights := trained(callback.model, n)).requires_grad:
        weights.register_hook(torch.neg)


@edit()
def freeze(callback, n):
    trained(callback.model, n).requires_grad_(False)


@edit()
def replace_parameter(callback, n):
    linear = layer(callback.model, n)[2]
    name = "weight" if linear.bias is None else "bias"
    setattr(linear, name, nn.Parameter(getattr(linear, name).detach().clone()))


@edit()
def replace_buffers(callback, n):
    for module in callback.model.policy.modules():
        for name in {"running_var", "atoms"} & dict(module.named_buffers(recurse=False)).keys():
            setattr(module, name, getattr(module, name) * 2)


@edit()
def replace_data(callback, n):
    weights = trained(callback.model, n)
    weights.data = weights.data * 0.5


@edit(followed=True)
def scale_weights(callback, n):
    trained(callback.model, n).data.mul_(0.5)


@edit(followed=True)
def prune_through_a_view(callback, n):
    trained(callback.model, n).data.view(-1)[::2] = 0


@edit()
def replace_layer(callback, n):
    parent, name, old = layer(callback.model, n)
    shape = old.in_features, old.out_features
    is_noisy = isinstance(old, NoisyLinear)
    new = NoisyLinear(*shape, 0.5) if is_noisy else nn.Linear(*shape, bias=old.bias is not None)
    setattr(parent, name, new)


@edit()
def add_dropout(callback, n):
    parent, name, old = layer(callback.model, n, nn.ReLU | nn.Tanh)
    setattr(parent, name, nn.Sequential(old, nn.Dropout(0.3)))


@edit(followed=True)
def set_training_mode(callback, n):
    callback.model.policy.set_training_mode(not callback.has_batch_norm)


@edit()
def load_parameters(callback, n):
    callback.first = getattr(callback, "first", None) or copy.deepcopy(
        callback.model.get_parameters()
    )
    with contextlib.suppress(ValueError, RuntimeError):  # Another edit has changed the layers.
        callback.model.policy.load_state_dict(callback.first["policy"])


@edit(followed=True)
def scale_buffer(callback, n):
    names = "rewards", "advantages", "returns", "values", "log_probs"
    name = pick([name for name in names if hasattr(buffer(callback.model), name)], n)
    setattr(buffer(callback.model), name, getattr(buffer(callback.model), name) * np.float32(0.5))


@edit(followed=True)
def blank_observations(callback, n):
    for part in parts(buffer(callback.model).observations):
        part[n % 3] = 0


@edit(followed=True)
def shorten_horizon(callback, n):
    buffer(callback.model).gae_lambda = 0.1


@edit()
def wrap_add(callback, n):
    original, place = (
        buffer(callback.model).add,
        3 if hasattr(callback.model, "replay_buffer") else 2,
    )

    def negating(*arguments, **keywords):
        original(*arguments[:place], -arguments[place], *arguments[place + 1 :], **keywords)

    buffer(callback.model).add = negating


@edit()
def replace_advantages(callback, n):
    buffer(callback.model).compute_returns_and_advantage = lambda **_: None


@edit(followed=True)
def zero_local(callback, n):
    names = "actions", "clipped_actions", "buffer_actions", "values", "log_probs", "rewards"
    present = [name for name in (*names, "new_obs", "obs_tensor") if name in callback.locals]
    for part in parts(callback.locals[pick(present, n)]) if present else ():
        part[n % 3] = 0


@edit(followed=True)
def end_episode(callback, n):
    if "dones" in callback.locals:
        callback.locals["dones"][n % 3] = True


@edit(followed=True)
def flip_truncation(callback, n):
    for info in callback.locals.get("infos", ()):
        info["TimeLimit.truncated"] = not info["TimeLimit.truncated"]


@edit(followed=True)
def add_random_bonus(callback, n):
    if "rewards" in callback.locals:
        callback.locals["rewards"] += np.random.rand() + torch.rand(1).item()


class Editor(BaseCallback):
    """Applies edits to the model.

    Each is a tuple: the edit's name, the event, the occurrence of that event at which to apply it,
    the number that it takes, and whether to repeat it at every later occurrence.
    """

    def __init__(self, edits, patches):
        super().__init__()
        self.edits, self.patches, self.counts = edits, patches, dict.fromkeys(EVENTS, 0)
        for event in EVENTS:
            setattr(self, f"_on_{event}", functools.partial(self.edit, event))

    def _init_callback(self):
        self.has_batch_norm = any(type(m) is nn.BatchNorm1d for m in self.model.policy.modules())

    def _on_step(self):
        """`__init__` replaces this method, as it does those of the other events."""

    def edit(self, event):
        count, self.counts[event] = self.counts[event], self.counts[event] + 1
        for name, when, first, number, again in self.edits:
            first *= {"training_start": 0, "step": 4}.get(event, 1)
            if when == event and (count == first or (again and count > first)):
                EDITS[name](self, number)
        return True


class Stacking(Wander):
    """Its observations are the last two frames, as Atari's are the last four."""

    stacks_frames = True

    def _observe(self):
        older = self.frames[1] if self.age else np.zeros_like(self.frames[1])
        self.frames = np.stack([older, super()._observe()[0]])
        return self.frames

    frames = np.zeros(IMAGES.shape, np.uint8)


@dataclass
class StackingCase(Case):
    def env(self):
        with mock.patch("fast.twins.Wander", Stacking):
            return super().env()


def steady(case):
    """Adam's first steps are the sign of the gradient, which magnifies rounding near zero."""
    case = copy.deepcopy(case)
    options = case.arguments.setdefault("policy_kwargs", {})
    options["optimizer_kwargs"] = options.get("optimizer_kwargs", {}) | {"eps": 1e-3}
    options.setdefault("net_arch", [8])
    return case


FRAMES = StackingCase(DQN, IMAGES, CHOICES, CASES["dqn-images"].arguments)
NAMES = "a2c", "a2c-images", "ppo", "ppo-gaussian", "ppo-sde", "ppo-parts-levers", "maskable"
NAMES += "ppo-own-extractor", "dqn", "qrdqn", "sac", "sac-sde", "tqc", "td3", "ddpg"
NAMES += "xqc", "rainbow"
MODELS = {name: steady(CASES[name]) for name in NAMES} | {"dqn-frames": steady(FRAMES)}


def train_stock(case, callback):
    agent = case.build(fast=False)
    agent.model.learn(STEPS, callback)
    return agent


def train_fast(case, callback):
    agent = case.build(fast=True, has_callbacks=True)
    callbacks = Callbacks(agent.running_callbacks())
    agent.set_up(STEPS, callbacks, is_new_run=True)
    callbacks.callbacks = [callback]
    callbacks.init_callback(agent.model)
    agent.start_callbacks()
    while agent.model.num_timesteps < STEPS:
        assert agent.collect()
        agent.update()
    agent.end_training()
    callbacks.on_training_end()
    return agent


def assert_trains_as_stock(name, edits):
    case = MODELS[name]
    with contextlib.ExitStack() as patches:
        stock = train_stock(case, Editor(edits, patches))
    with contextlib.ExitStack() as patches:
        fast = train_fast(case, Editor(edits, patches))
    torch.testing.assert_close(state(fast), state(stock), rtol=2e-3, atol=2e-5)
    assert fast.fallback_reason is None or not FOLLOWED.issuperset(name for name, *_ in edits)


def draw_edit(random):
    name, event = random.choice(sorted(EDITS)), random.choice(EVENTS)
    return name, event, random.randrange(3), random.randrange(60), random.random() < 0.5


# Drawn from a generator, since hypothesis would spend most examples on variants of a few edits.
@pytest.mark.long
@settings(max_examples=80, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_any_edits_give_what_stock_sb3_gives(random):
    name = random.choice(sorted(MODELS))
    edits = [draw_edit(random) for _ in range(random.randint(1, 3))]
    note(f"{name}: {edits}")
    assert_trains_as_stock(name, edits)


@pytest.mark.parametrize("name", EDITS)
def test_each_edit_alone_in_the_middle_of_a_rollout(name, monkeypatch):
    # Watch as on Python 3.12 and later. The other tests watch as this Python does by default.
    monkeypatch.setattr("rlx.algorithms.cpu.watch.DICTS_HAVE_VERSIONS", False)
    assert_trains_as_stock("a2c", [(name, "step", 1, 2, name in FOLLOWED)])


@pytest.mark.parametrize("name", ["xqc", "rainbow"])
def test_statistics_and_atoms_that_are_replaced_count(name):
    assert_trains_as_stock(name, [("replace_buffers", "step", 1, 0, False)])


@pytest.mark.parametrize("name", ["scale_weights", "prune_through_a_view"])
def test_filters_that_change_in_place_act_at_once(name):
    assert_trains_as_stock("a2c-images", [(name, "step", 0, 4, True)])


class Reader(BaseCallback):
    """Reads as loggers do, without drawing from a generator."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        model, policy = self.model, self.model.policy
        chosen = optimizer(model, 0)
        gradients = [p.grad for p in chosen.param_groups[0]["params"]]
        self.seen.append(
            {
                "basics": [self.locals["self"] is model, policy.training, len(chosen.state)],
                "weights": nn.utils.parameters_to_vector(policy.parameters()).detach(),
                "gradients": [grad.view(-1).clone() for grad in gradients if grad is not None],
                "locals": {
                    key: copy.deepcopy(value)
                    for key, value in self.locals.items()
                    if isinstance(value, np.ndarray | torch.Tensor)
                },
            }
        )
        if hasattr(model, "rollout_buffer"):
            self.seen[-1]["entropy"] = policy.action_dist.entropy()
        if self.n_calls == 8:
            model.predict(self.locals["new_obs"], deterministic=True)
            pickle.dumps(policy.state_dict())
            model.get_parameters()
        return True


@pytest.mark.parametrize("name", sorted(MODELS))
def test_a_reader_sees_what_sb3_shows_and_changes_no_bit(name):
    case, expected, reader = MODELS[name], Reader(), Reader()
    train_stock(case, expected)
    agent = train_fast(case, reader)
    assert agent.fallback_reason is None
    assert type(agent.model) is case.algorithm
    torch.testing.assert_close(reader.seen, expected.seen, rtol=2e-3, atol=1e-4)
    alone = train(case.build(fast=True), STEPS)
    torch.testing.assert_close(state(agent), state(alone), rtol=0, atol=0)


@pytest.mark.parametrize("edits", [[], [("zero_local", "step", 1, 3, False)]])
def test_a_frame_buffer_holds_what_sb3s_buffer_would(edits):
    stock = train_stock(MODELS["dqn-frames"], Editor(edits, None)).replay_buffer
    ours = train_fast(MODELS["dqn-frames"], Editor(edits, None)).replay_buffer
    assert isinstance(ours, FrameBuffer)
    assert ours.stores_frames == (not edits)
    assert stock.dones.any()
    np.testing.assert_array_equal(ours.next_observations, stock.next_observations)
    np.testing.assert_array_equal(ours.observations, stock.observations)


def test_a_method_that_was_replaced_before_the_run_keeps_it_on_stock_sb3(monkeypatch):
    case = CASES["ppo"]
    monkeypatch.setattr(RolloutBuffer, "compute_returns_and_advantage", lambda *_, **__: None)
    assert case.fast_agent_class() is None


def test_maskable_ppo_takes_a_last_minibatch_of_one_on_stock_sb3_too():
    case = copy.deepcopy(MODELS["maskable"])
    case.arguments["batch_size"] = 17
    results = []
    for fast in False, True:
        agent = case.build(fast=fast)
        agent.set_up(STEPS)
        agent.reset_episodes()
        agent.collect()
        agent.update()
        assert agent.model.normalize_advantage
        results.append(state(agent))
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-5)


class LocalsRecorder(BaseCallback):
    def __init__(self):
        super().__init__()
        self.names, self.counters = [], []

    def _on_step(self):
        self.names.append(set(self.locals))
        keys = "num_collected_steps", "num_collected_episodes", "idx", "done"
        self.counters.append([self.model._episode_num, *map(self.locals.get, keys)])
        return True


def test_an_off_policy_rollout_has_sb3s_locals():
    expected, found = LocalsRecorder(), LocalsRecorder()
    train_stock(MODELS["dqn"], expected)
    train_fast(MODELS["dqn"], found)
    assert all(theirs <= ours for theirs, ours in zip(expected.names, found.names, strict=True))
    assert found.counters == expected.counters


def test_a_callback_can_flatten_the_filters_of_a_target_critic():
    agent = CASES["sac-images"].build(fast=True, has_callbacks=True)
    filters = agent.model.critic_target.features_extractor.cnn[2].weight
    with agent.running_callbacks():
        filters.data.view(-1).zero_()
    assert not filters.any()


class NeverCollects(BaseCallback):
    def _on_training_start(self):
        self.model.train_freq = self.model.train_freq._replace(frequency=0)

    def _on_rollout_end(self):
        raise RuntimeError("A rollout has ended without a step.")

    def _on_step(self):
        return True


@pytest.mark.parametrize("train_with", [train_stock, train_fast])
def test_a_rollout_of_no_steps_is_refused(train_with):
    with pytest.raises(AssertionError, match="one step or episode"):
        train_with(MODELS["dqn"], NeverCollects())
