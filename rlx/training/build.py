"""Building a rank's trainer from its parts, and putting it where the newest checkpoint left off.

A new run is a resume from no checkpoint, so both take this path.
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch

from rlx.algorithms.agent import Agent
from rlx.algorithms.building import build_agent
from rlx.algorithms.device import choose_device, describe_device
from rlx.algorithms.resources import best_threads, use_threads
from rlx.algorithms.sb3.agents import OnPolicyAgent, SB3Agent
from rlx.algorithms.sb3.callbacks import with_children
from rlx.config.algorithms import split_schedule
from rlx.config.schema import SCHEDULE_KEYS
from rlx.demos.imitation import Imitation
from rlx.demos.start import make_imitation, start_from_demos
from rlx.distributed import statistics
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup, TorchProcessGroup
from rlx.envs.vec_env import UserCodeVecEnv
from rlx.policies.files import PolicyFiles
from rlx.policies.saved_model import SavedModel
from rlx.runs.checkpoints import Checkpoint, list_checkpoints
from rlx.runs.logs import read_evaluations
from rlx.runs.ranks import Stage
from rlx.system.resources import available_cores
from rlx.system.user_code import import_object, source_checksums, user_classes
from rlx.training.checkpointer import Checkpointer, Stateful
from rlx.training.context import RankContext
from rlx.training.diagnosis_hook import DiagnosisHook
from rlx.training.envs import Envs, LocalEnvs
from rlx.training.evaluation_hook import EvaluationHook
from rlx.training.hooks import Hook, ProgressHook, StoppingHook, VideoHook
from rlx.training.metrics import Metrics, UpdateLogger
from rlx.training.parameter_server import Server, Worker
from rlx.training.preflight import spaces_only
from rlx.training.resume import Resume, Setup
from rlx.training.strategies import AllReduce, SingleProcess, Strategy
from rlx.training.trainer import Trainer
from rlx.training.user_code import UserCode
from rlx.training.user_logger import UserLogger

log = logging.getLogger(__name__)


def build_trainer(context: RankContext, resources: contextlib.ExitStack) -> Trainer:
    """Return the trainer of one rank. What it opens is closed by `resources`."""
    checkpoint = next(reversed(list_checkpoints(context.run)), None)
    if context.is_server:
        return _build_server(context, checkpoint, resources)

    envs = LocalEnvs(context, resources)
    metrics = Metrics(context, envs, checkpoint.step if checkpoint else 0, resources)
    agent = _build_agent(context, envs, _join_other_ranks(context))
    if context.config.init and not checkpoint:
        files = _load_initial_policy(context, agent)
        envs.tracker.load_env_state(files.read_env_state(), only_wrappers=True)
    imitation = make_imitation(agent, context.config) if context.config.demos.source else None
    if imitation and not checkpoint:
        _start_from_demos(context, imitation, envs)
    user_code = _set_up_agent(context, agent, envs, metrics, is_new_run=checkpoint is None)
    definitions = _user_definitions(context, agent, user_code)
    if not (definitions or user_code or agent.model.action_noise):
        envs.tracker.use_fast_rng_swap()
    resume = None
    if checkpoint and context.is_worker:
        # A worker gets all else from its server.
        envs.tracker.load_env_state(PolicyFiles.in_folder(checkpoint).read_env_state())
    elif checkpoint:
        resume = Resume(context, checkpoint)
        if imitation:
            imitation.load_state_dict(resume.state["demos"])
    setup = Setup(agent, _choose_threads(context, agent, resume), source_checksums(definitions))

    strategy = _make_strategy(context, agent, envs, metrics)
    context.heartbeat.set_stage(Stage.CONNECTED)
    _start_or_resume(agent, strategy, setup, user_code, resume)
    resources.enter_context(use_threads(setup.threads))
    _log_hardware(agent, envs, setup.threads)
    if context.is_worker:
        metrics.start()
        return Trainer(context, agent, strategy, metrics, checkpointer=None)
    # The order matters: checking the setup may leave the fast paths, and user code may draw
    # random numbers or call the environments.
    parts = {"setup": setup, "user_code": user_code, "agent": agent, "envs": envs.tracker}
    states: dict[str, Any] = {name: part for name, part in parts.items() if part is not None}
    if imitation:
        states["demos"] = imitation
    return _assemble(context, agent, strategy, metrics, states, resume, resources, user_code)


def _build_server(
    context: RankContext, checkpoint: Checkpoint | None, resources: contextlib.ExitStack
) -> Trainer:
    config = context.config
    agent = build_agent(config, spaces_only(config), torch.device("cpu"))
    assert isinstance(agent, OnPolicyAgent)
    context.heartbeat.message.device = "cpu"
    resources.enter_context(use_threads(1))
    if config.init and not checkpoint:
        _load_initial_policy(context, agent)
    server = Server(context, agent)
    resources.callback(server.log_summary)
    metrics = Metrics(context, server.envs, checkpoint.step if checkpoint else 0, resources)
    _set_up_agent(context, agent, server.envs, metrics, is_new_run=checkpoint is None)
    resume = Resume(context, checkpoint) if checkpoint else None
    if resume:
        resume.restore_model(agent)
        agent.load_state_dict({"counters": resume.state["agent"]["counters"]})
        server.envs.global_step = resume.state["global_step"]
        server.envs.latest_env_state = resume.env_state()
        resume.warn_inexact("a parameter server's workers keep no fixed order")
    context.heartbeat.set_stage(Stage.SERVING)
    return _assemble(context, agent, server, metrics, {"agent": agent}, resume, resources)


def _assemble(
    context: RankContext,
    agent: Agent,
    strategy: Strategy,
    metrics: Metrics,
    states: Mapping[str, Stateful],
    resume: Resume | None,
    resources: contextlib.ExitStack,
    user_code: UserCode | None = None,
) -> Trainer:
    """Start the clock, and add the hooks and the checkpointer."""
    envs, evaluations = strategy.envs, read_evaluations(context.run)
    context.set_elapsed(resume.elapsed if resume else 0.0)
    # `waits` counts the time spent waiting for other ranks, so it takes over the saved total.
    context.waits.seconds = context.stopwatch.seconds.pop("communication", 0.0)
    metrics.start()
    hooks: list[Hook] = []
    if context.is_main_rank:
        hooks = [
            ProgressHook(context, envs, metrics),
            EvaluationHook(context, agent, envs, metrics, evaluations),
            *([VideoHook(context, agent, envs)] if context.config.video.every else []),
            StoppingHook(context, evaluations),
            DiagnosisHook(context, agent, metrics, envs.global_step),
        ]
    for hook in hooks:
        resources.callback(hook.close)
        context.heartbeat.each_tick(hook.on_tick)
    checkpointer = Checkpointer(context, agent, envs, metrics, states, evaluations, resume)
    return Trainer(context, agent, strategy, metrics, checkpointer, hooks, user_code)


def _join_other_ranks(context: RankContext) -> ProcessGroup:
    """Return the group of ranks that train in step with this one, once they are connected."""
    hardware, group = context.config.hardware, SINGLE_PROCESS
    context.heartbeat.set_stage(Stage.JOINING)
    if hardware.world_size > 1 and not context.is_worker:
        group = TorchProcessGroup(
            context.rank, hardware.world_size, context.store, context.waits, hardware.nodes
        )
    group.connect()
    return group


def _build_agent(context: RankContext, envs: LocalEnvs, group: ProcessGroup) -> SB3Agent:
    config = context.config
    local_rank = context.rank % config.hardware.ranks
    device = choose_device(config, envs.vec_env.observation_space, local_rank, group)
    group.use_device(device)
    context.heartbeat.message.device = describe_device(device)
    return build_agent(config, envs.vec_env, device, group, has_callbacks=context.has_user_code)


def _load_initial_policy(context: RankContext, agent: Agent) -> PolicyFiles:
    """Load the policy that `init=` named, and return its files."""
    files = PolicyFiles.in_folder(context.run.init)
    SavedModel.read(files).initialize(agent.model)
    return files


def _start_from_demos(context: RankContext, imitation: Imitation, envs: LocalEnvs) -> None:
    """Let the main rank learn from the demonstrations. `synchronize` later shares its weights."""
    agent, env_state = imitation.agent, None
    if context.is_main_rank:
        with use_threads(_choose_threads(context, agent, resume=None)):
            steps, digest, env_state = start_from_demos(imitation, context.run.record.working_dir)
        context.run.update(demo_steps=steps, demo_digest=digest)
    moments, env_state = agent.group.broadcast((statistics.moments(agent.normalizer), env_state))
    statistics.set_moments(agent.normalizer, moments)
    envs.tracker.load_env_state(env_state, only_wrappers=True)


def _set_up_agent(
    context: RankContext, agent: SB3Agent, envs: Envs, metrics: Metrics, *, is_new_run: bool
) -> UserCode | None:
    """Give the agent its logger, its budget and its callbacks. Return the user code, if any."""
    model, total_timesteps = agent.model, context.config.total_timesteps
    context.heartbeat.each_tick(lambda: envs.fill_heartbeat(context.heartbeat.message))
    if not context.has_user_code:
        # This runs for each recorded value, and is quicker than a lambda.
        step = functools.partial(getattr, model, "num_timesteps")
        metrics.update_logger = UpdateLogger(metrics.files, step, total_timesteps)
        model.set_logger(metrics.update_logger)
        agent.set_up(total_timesteps)
        return None
    assert isinstance(envs, LocalEnvs) and isinstance(envs.vec_env, UserCodeVecEnv)
    metrics.update_logger = logger = UserLogger(context, metrics.run_file, lambda: envs.global_step)
    model.set_logger(logger)
    return UserCode(context, agent, envs.vec_env, logger, is_new_run=is_new_run)


def _make_strategy(
    context: RankContext, agent: Agent, envs: LocalEnvs, metrics: Metrics
) -> SingleProcess:
    if context.is_worker:
        assert isinstance(agent, OnPolicyAgent)
        return Worker(context, agent, envs, metrics)
    return (AllReduce if agent.group.size > 1 else SingleProcess)(context, agent, envs)


def _start_or_resume(
    agent: SB3Agent,
    strategy: SingleProcess,
    setup: Setup,
    user_code: UserCode | None,
    resume: Resume | None,
) -> None:
    tracker = strategy.envs.tracker

    def after_first_reset() -> None:
        if user_code:
            user_code.start()
        tracker.end_startup()

    if resume:
        resume.restore_rank(agent, strategy, setup, user_code, after_first_reset)
    else:
        strategy.start_episodes()
        after_first_reset()
    strategy.synchronize()


def _choose_threads(context: RankContext, agent: Agent, resume: Resume | None) -> int:
    threads, cores = context.config.hardware.threads, available_cores()
    if threads != "auto":
        return threads
    # Another number of threads may round differently.
    if resume and resume.has_episodes and resume.state["setup"]["threads"] <= cores:
        return resume.state["setup"]["threads"]
    return best_threads(agent.model, cores)


def _user_definitions(context: RankContext, agent: Agent, user_code: UserCode | None) -> list[Any]:
    """Return the user's classes and functions that take part in learning, except environments."""
    buffers = [getattr(agent.model, "rollout_buffer", None), agent.replay_buffer]
    schedules = [getattr(context.config.algo, key, None) for key in SCHEDULE_KEYS]
    # A schedule that is neither a number nor a name such as lin_3e-4 is an import path.
    paths = [schedule for schedule in schedules if schedule and not split_schedule(schedule)]
    functions = [import_object(path, "algo") for path in paths]
    return [
        *user_classes([agent.model, *buffers, *agent.policy.modules()]),
        *filter(inspect.isfunction, functions),
        *user_classes(with_children(user_code.callbacks if user_code else [])),
    ]


def _log_hardware(agent: Agent, envs: LocalEnvs, threads: int) -> None:
    n_envs = envs.vec_env.num_envs
    count = "1 environment" if n_envs == 1 else f"{n_envs} environments"
    log.info(
        "Hardware: %s, %s; %s, %s.",
        describe_device(agent.model.device),
        "1 thread" if threads == 1 else f"{threads} threads",
        f"{count} in one batched simulator" if envs.tracker.config.is_batched else count,
        envs.tracker.backend,
    )
