from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import rlkit
from rlkit.cli.config.model import DEFAULT_MODEL, ModelConfig
from rlkit.cli.config.run import RunConfig
from rlkit.errors import InputError


@dataclass(kw_only=True)
class LearnerConfig(ModelConfig, RunConfig):
    learning_rate: float | None = None
    """AdamW's learning rate. The default depends on the recipe (1e-6 for GRPO), and is ten times that with LoRA."""
    default_model_learning_rate: float | None = None
    """The default learning rate for SmolLM2-135M-Instruct only, which needs a far higher one than larger models."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after the warm-up: constant, or a decay to min_lr_rate at max_steps."""
    min_lr_rate: float = 0.0
    """The fraction of the learning rate at which a linear or cosine decay ends."""
    warmup_steps: float = 0.0
    """Steps of linear learning rate warm-up. A value below 1 is a fraction of max_steps."""
    optim: Literal["adamw_torch", "adamw_8bit"] = "adamw_torch"
    """The optimiser. adamw_8bit, from bitsandbytes, stores Adam's moments in 2 bytes per weight instead of 8."""
    adam_beta1: float = 0.9
    """The decay rate of Adam's first moment."""
    adam_beta2: float = 0.999
    """The decay rate of Adam's second moment."""
    adam_epsilon: float = 1e-8
    """Added to Adam's denominator."""
    weight_decay: float = 0.0
    """AdamW's weight decay, on every trained weight."""
    max_grad_norm: float | None = 1.0
    """Clip the gradient to this norm."""
    num_iterations: int = 1
    """Epochs over each batch (PPO epochs)."""
    mini_batches: int = 1
    """Split each batch into this many mini-batches, with one optimiser update for each."""
    token_budget: int | None = None
    """The micro-batch size in distinct tokens, for gradient accumulation. Lower it on OOM: the gradient is the same."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    check_memory: bool = True
    """Show the memory plan before loading the model, and refuse a run that clearly cannot fit."""
    train_vision: bool = False
    """Also train a vision-language model's vision tower and connector. With --lora_r, they get adapters too."""
    lora_r: int | None = None
    """Train a LoRA adapter of this rank, and freeze the model."""
    lora_alpha: float = 32.0
    """The adapter's output is scaled by lora_alpha / lora_r."""
    lora_target_modules: list[str] = field(default_factory=list)
    """The layers that get an adapter. By default, the text model's linear layers and any MoE experts."""

    usual_learning_rate = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "learning_rate", "default_model_learning_rate", "warmup_steps", "weight_decay")
        if self.learning_rate is None:
            rate = self.default_model_learning_rate if self.model == DEFAULT_MODEL else None
            rate = self.usual_learning_rate if rate is None else rate
            self.learning_rate = float(f"{10 * rate:.12g}") if self.lora_r else rate
        self.at_least(1e-12, "max_grad_norm", "lora_alpha")
        self.at_least(1e-30, "adam_epsilon")
        if not (0 <= self.adam_beta1 < 1 and 0 <= self.adam_beta2 < 1):
            raise InputError("--adam_beta1 and --adam_beta2 must be at least 0, and below 1.")
        self.fractions("min_lr_rate")
        self.only_with(self.lr_scheduler_type != "constant", "--lr_scheduler_type linear or cosine", "min_lr_rate")
        self.at_least(1, "num_iterations", "mini_batches", "token_budget", "lora_r")
        self.only_with(self.lora_r, "--lora_r", "lora_alpha", "lora_target_modules")

    def model_settings(self) -> dict[str, Any]:
        targets = self.lora_target_modules or "all-linear"
        lora = rlkit.LoRA(self.lora_r, self.lora_alpha, targets, self.seed) if self.lora_r else None
        return (
            super().model_settings()
            | {"lora": lora, "shard": True}
            | self.values("gradient_checkpointing", "train_vision")
        )

    def memory_settings(self) -> dict[str, Any]:
        own = self.values("lora_r", "load_in_4bit", "optim", "gradient_checkpointing", "token_budget")
        return super().memory_settings() | own

    def plan_memory(self) -> None:
        """From the model's config alone, so before its weights are downloaded."""
        from rlkit.cli.config.memory import check_fits  # It imports torch.

        if self.check_memory:
            check_fits(self.model, self.model_settings(), self.memory_settings())

    def build_policy(self, **options: Any) -> rlkit.Policy:
        self.plan_memory()
        return super().build_policy(**options)

    def build_scalar_model(self, name: str) -> rlkit.ScalarModel:
        """A reward model or a critic, to be trained."""
        self.seed_generators()
        of_another: dict[str, Any] = {} if name == self.model else {"revision": None, "chat_template": None}
        return rlkit.ScalarModel.from_pretrained(name, **self.model_settings() | of_another)

    def learner_settings(self) -> dict[str, Any]:
        """For ``Learner``."""
        schedule = rlkit.training.Schedule(self.lr_scheduler_type, self.warmup_steps, self.max_steps, self.min_lr_rate)
        same = self.values("learning_rate", "weight_decay", "max_grad_norm", "token_budget", "mini_batches", "seed")
        adam = {"optim": self.optim, "betas": (self.adam_beta1, self.adam_beta2), "eps": self.adam_epsilon}
        return same | adam | {"schedule": schedule, "epochs": self.num_iterations}

    def build_learner(self, objective: rlkit.objectives.Objective) -> rlkit.Learner:
        return rlkit.Learner(objective, **self.learner_settings())
