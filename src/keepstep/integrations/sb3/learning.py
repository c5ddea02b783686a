"""`learn`, which runs an agent's own `learn` and saves between its rollouts."""

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from stable_baselines3.common import logger as sb3_logger
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit
from stable_baselines3.common.utils import safe_mean

import keepstep
from keepstep.integrations.common import check_command
from keepstep.integrations.common.managed_run import Checkpointing, ManagedRun
from keepstep.integrations.common.storage import Location
from keepstep.integrations.sb3 import checking, contents, private
from keepstep.runtime import log

Agent = TypeVar("Agent")


def learn(
    model: Agent,
    directory: Location,
    total_timesteps: int,
    *,
    checkpointing: Mapping[str, Any] | None = None,
    **as_learn: Any,
) -> Agent:
    """Call `model.learn`, resumed from a run folder and saved to it as training goes.

    A checkpoint has the networks, the optimizers, the replay buffer, the environments, the action
    noise, the callbacks' attributes and the RNG state. It is saved between two rollouts: after the
    first one, then at most once a minute and for at most 1% of the training time, and at the end.
    SIGTERM and Ctrl-C finish the rollout and its updates, and save first.

    Args:
        model: An agent of Stable-Baselines3 that has an environment.
        directory: The run folder, or a bucket's URL.
        total_timesteps: The value of `model.num_timesteps` at which the run ends.
        checkpointing: The keywords of `CheckpointManager` and of its `restore_or_initialize`. It
            also takes `exclude`, the attributes of environments and callbacks not to save.
        **as_learn: The other keywords of `model.learn`, such as `callback`.

    Returns:
        The agent.

    Raises:
        TypeError: `model` is not an agent, or `checkpointing` has an unknown keyword.
        ValueError: The agent has no environment.
        UnsupportedError: An environment has a simulator whose state cannot be reached.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> from keepstep.integrations.sb3 import learn
        >>> model = learn(A2C("MlpPolicy", "CartPole-v1", seed=0), "runs/a", 20)
        >>> again = learn(A2C("MlpPolicy", "CartPole-v1", seed=0), "runs/a", 30)  # Takes 10 steps.
        >>> again.num_timesteps
        30
    """
    private.check(model)
    _LearnCall(model, directory, int(total_timesteps), checkpointing or {}, as_learn).run()
    return model


class _Hooks(CallbackList):  # type: ignore[misc]
    """Restores after the start hooks of the user's callbacks, and saves before their end hooks."""

    def __init__(self, callbacks: list[BaseCallback], call: "_LearnCall") -> None:
        super().__init__(callbacks)
        self._call = call

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super().on_training_start(locals_, globals_)
        self._call.resume()

    def on_training_end(self) -> None:
        self._call.finish()
        super().on_training_end()


class _LearnCall:
    """One call to `learn`."""

    def __init__(
        self,
        model: Any,
        directory: Location,
        total: int,
        checkpointing: Mapping[str, Any],
        as_learn: dict[str, Any],
    ) -> None:
        if model.env is None:
            raise ValueError("The agent has no environment. Call model.set_env(env) first.")
        bound = inspect.signature(model.learn).bind(total, **as_learn)
        bound.apply_defaults()
        self._model, self._total, self._arguments = model, total, bound.arguments
        self._as_learn, self._callbacks = as_learn, _as_list(as_learn.get("callback"))
        self._is_off_policy = isinstance(model, OffPolicyAlgorithm)
        # Saves block by default, or they would need the memory for a second replay buffer.
        keywords = {"incremental": self._is_off_policy, **checkpointing}
        keywords["harmless"] = checking.with_derived_values(keywords.get("harmless", ()))
        self._checkpointing = Checkpointing(keywords, "learn", own=["exclude"])
        self._options, exclude = keywords.get("options"), keywords.get("exclude", ())
        self._progress = contents.Progress(model)
        self._training = contents.training_objects(model, self._callbacks, exclude)
        checkpoint = contents.checkpoint_of(model, self._training, self._progress, exclude)
        with self._checkpointing.explaining_errors():
            self._manager = self._checkpointing.manager(
                checkpoint, directory, first_step=_steps_per_rollout(model)
            )
        facts = checking.facts_of(self._training)
        self._checks = ManagedRun(self._manager).leave_steps_to_trainer(facts)
        self._counted_step = self._saved_step = -1

    def run(self) -> None:
        """Run `model.learn` to its end."""
        model, arguments = self._model, dict(self._as_learn)
        self._collect, self._dump = model.collect_rollouts, model.dump_logs
        methods: dict[str, Any] = {"collect_rollouts": self._collect_rollouts}
        if not self._is_off_policy and self._arguments["log_interval"] is not None:
            # The agent counts its rollouts in a local variable, which starts at 0 again.
            methods["dump_logs"], arguments["log_interval"] = self._dump_logs, 1
        arguments["callback"] = _Hooks(self._callbacks, self)
        if check_command.is_running():
            checking.redirect_output(self._training)
        with (
            self._checkpointing.explaining_errors(),
            self._manager,
            self._same_tensorboard_folder(),
            private.overriding(model, **methods),
        ):
            self._checkpointing.listen(self._manager)  # The workers then ignore those signals.
            self._training.record_environments()
            start = 0 if self._arguments["reset_num_timesteps"] else model.num_timesteps
            model.learn(self._total - start, **arguments)

    def resume(self) -> None:
        """Restore the run, now that the agent and the callbacks have set themselves up."""
        model, progress = self._model, self._progress
        settings = checking.digest_of(self._training.record_settings(), self._total)
        keepstep.list_objects(self._manager.checkpoint)  # Refuses what cannot be saved.
        if self._manager.restore_or_initialize(**self._checkpointing.for_restore):
            self._saved_step = model.num_timesteps
            change = "" if settings == progress.settings else checking.CHANGED_SETTINGS
            self._checks.record_applied(model.num_timesteps, change)
            private.count_speed_from_now(model)
            if self._total in progress.stopped:
                log.notice("A callback has ended this run. To go on, raise total_timesteps.")
        progress.settings, self._counted_step = settings, model.num_timesteps
        if model.tensorboard_log is not None and not private.has_own_logger(model):
            progress.log_number = int(model.logger.dir.rpartition("_")[2])

    def finish(self) -> None:
        """Save the end of the run."""
        if self._model.num_timesteps != self._saved_step:
            self._save_if_due(force=True)

    def _collect_rollouts(self, *arguments: Any, **keywords: Any) -> Any:
        """Save if that is due, and collect the next rollout.

        The hook `on_rollout_start` would be too late, since gSDE has drawn its noise by then.
        """
        if self._total in self._progress.stopped:
            return RolloutReturn(0, 0, continue_training=False) if self._is_off_policy else False
        if self._model.num_timesteps != self._counted_step:
            self._save_if_due()
        result = self._collect(*arguments, **keywords)
        if result.continue_training if self._is_off_policy else result:
            self._progress.rollouts += 1
        else:
            self._progress.stopped.append(self._total)
        return result

    def _dump_logs(self, iteration: int = 0) -> None:
        if not iteration:  # A callback asks for it.
            self._dump()
        elif self._progress.rollouts % self._arguments["log_interval"] == 0:
            self._dump(self._progress.rollouts)

    def _save_if_due(self, *, force: bool = False) -> None:
        step = self._counted_step = self._model.num_timesteps
        if self._checks.step(step) or force or self._manager.should_save(step):
            rewards = [episode["r"] for episode in self._model.ep_info_buffer]
            metrics = {"ep_rew_mean": safe_mean(rewards)}
            self._manager.save(step, metrics=metrics, force=True)
            self._saved_step = step

    @contextlib.contextmanager
    def _same_tensorboard_folder(self) -> Iterator[None]:
        """Make a resumed run go on in its own TensorBoard folder, and not start a new one."""
        model, number = self._model, 0
        if model.tensorboard_log is not None and not private.has_own_logger(model):
            number = self._saved_log_number()
        if not number:
            yield
            return
        folder = os.path.join(model.tensorboard_log, f"{self._arguments['tb_log_name']}_{number}")
        formats = ["stdout", "tensorboard"] if model.verbose else ["tensorboard"]
        with private.logging_to(model, sb3_logger.configure(folder, formats)):
            yield

    def _saved_log_number(self) -> int:
        # Whatever is wrong with the folder, the restore reports it or gets past it.
        with contextlib.suppress(keepstep.KeepstepError):
            if (path := self._manager.latest_checkpoint) is not None:
                return int(keepstep.load(path, select="progress/log_number", options=self._options))
        return 0


def _steps_per_rollout(model: Any) -> int | None:
    if not isinstance(model, OffPolicyAlgorithm):
        return int(model.n_steps * model.n_envs)
    count, unit = model.train_freq
    return int(count * model.n_envs) if unit is TrainFrequencyUnit.STEP else None


def _as_list(callback: Any) -> list[BaseCallback]:
    """Return the callbacks in any form of `callback=` that `model.learn` takes."""
    if isinstance(callback, list):
        return list(callback)
    if callback is None or isinstance(callback, BaseCallback):
        return [callback] if callback else []
    return [ConvertCallback(callback)]
