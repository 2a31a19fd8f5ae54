"""Which trainers, and which of their settings, `attach` can honor. It refuses the others by name."""

from transformers import Trainer, TrainingArguments

from padless.errors import UserError
from padless.integrations.loader import Loader

# Where a trainer's loss lives, and the modules whose versions of these are plain cross-entropy.
_LOSS_METHODS = ("compute_loss", "training_step")
_PLAIN_MODULES = ("transformers.trainer", "trl.trainer.sft_trainer")
_OWN_LOOP = "or write the loop yourself, with `padless.Loader`"


def check_loss(trainer: object) -> None:
    """Refuse a trainer whose loss is not that of `Trainer` or `SFTTrainer`."""
    name = type(trainer).__name__
    if not isinstance(trainer, Trainer):
        raise UserError(f"A {name} is no transformers.Trainer. Give a Trainer or TRL's SFTTrainer, {_OWN_LOOP}.")
    for method in _LOSS_METHODS:
        module = getattr(getattr(trainer, method), "__module__", None) or ""
        if module.startswith("padless."):
            raise UserError(f"This {name} already has a loader attached. Make a new trainer for another.")
        # The class tells, since `functools.wraps` gives a method the module of the one that it overrides.
        owner = next(cls for cls in type(trainer).__mro__ if method in vars(cls))
        if method in vars(trainer) or not {module, owner.__module__}.issubset(_PLAIN_MODULES):
            raise UserError(
                f"{name} has a `{method}` of its own, and padless would train on plain cross-entropy in its place. "
                f"Train it without `attach`, {_OWN_LOOP}."
            )


def check_settings(trainer: Trainer, loader: Loader) -> None:
    """Refuse each setting that would change the loss or the update, and that the loader's steps would bypass."""
    args = trainer.args
    if not isinstance(loader, Loader):
        raise UserError(f"A trainer must know its length, which a {type(loader).__name__} does not. Give a Loader.")
    if args.gradient_accumulation_steps != 1 or args.n_gpu > 1:
        raise UserError("The loader sets the step's size. Give gradient_accumulation_steps=1, and one GPU a rank.")
    if (loader.rank, loader.world_size) != (args.process_index, args.world_size):
        raise UserError(f"The loader is for {loader.world_size} ranks, and the trainer has {args.world_size}.")

    loss_type = getattr(args, "loss_type", "nll")
    optimizer = getattr(args.optim, "value", args.optim)
    parallelism = args.parallelism_config
    plain_loss = "padless computes plain cross-entropy"
    conflicts = [  # The setting, whether it is set, and why it cannot be honored.
        ("compute_loss_func", trainer.compute_loss_func, plain_loss),
        ("label_smoothing_factor", args.label_smoothing_factor, plain_loss),
        (f'loss_type="{loss_type}"', loss_type not in ("nll", "chunked_nll"), plain_loss),
        (
            "average_tokens_across_devices=False",
            args.world_size > 1 and not args.average_tokens_across_devices,
            "padless divides the loss by the targets of all ranks",
        ),
        ("neftune_noise_alpha", args.neftune_noise_alpha, "its noise would be scaled by a whole micro-batch's length"),
        ("use_liger_kernel", args.use_liger_kernel, "it would replace the layers after padless has probed them"),
        ("model_init", trainer.model_init, "it would replace the model after padless has probed it"),
        (
            f'optim="{optimizer}"',
            optimizer.endswith(("lomo", "layerwise")),
            "it would update the weights after each micro-batch, not after the step",
        ),
        ("deepspeed", trainer.is_deepspeed_enabled, "it would update the weights after each micro-batch"),
        (
            "parallelism_config",
            parallelism and parallelism.non_data_parallel_size > 1,
            "the loader gives each rank whole examples of its own",
        ),
        ("auto_find_batch_size", args.auto_find_batch_size, "the loader's micro_tokens sets the memory that is used"),
        (
            "chat_template_path",
            getattr(args, "chat_template_path", None),
            "the store was made with the template that `padless.prepare` was given",
        ),
    ]
    for setting, is_set, reason in conflicts:
        if is_set:
            raise UserError(f"`attach` cannot honor the trainer's {setting}: {reason}. Leave it out.")
    _check_targets(args, loader)


def _check_targets(args: TrainingArguments, loader: Loader) -> None:
    """TRL's settings for which tokens are trained have to agree with the stores, which decide that."""
    for store in loader.stores:
        manifest = store.manifest
        if not manifest.ledger.chats:
            continue
        trains_prompts = manifest.key["options"].get("train_on") == "all"
        for setting in ("assistant_only_loss", "completion_only_loss"):
            if trains_prompts and getattr(args, setting, None):
                raise UserError(
                    f"The trainer has {setting}=True, and the store trains every token. "
                    'Prepare it without train_on="all".'
                )
        if not trains_prompts and getattr(args, "completion_only_loss", None) is False:
            raise UserError(
                "The trainer has completion_only_loss=False, and the store trains no prompt. "
                'Prepare it with train_on="all".'
            )
