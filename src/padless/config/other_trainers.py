"""What other trainers call an option, and what to say to padless instead. These names are answered, never accepted."""

import json
import re
from collections.abc import Iterable
from typing import Literal

from padless.config.tree import Leaf

Spelling = Literal["flag", "keyword", "key"]  # On a command line, in Python, or in a YAML file.

# Names, with spaces between them, and their answer. An answer writes padless's options as flags in backticks, and
# `advice_for` spells those to suit the asker.
ADVICE: dict[str, str] = {
    # The model and the run.
    "model_name_or_path": "Give `--model`.",
    "model_revision": "Give `--revision`.",
    "model_init model_init_kwargs": "Give the model as `--model`, and changes to its config as `--model-config`.",
    "processing_class tokenizer_name": "Give `--tokenizer`.",
    "attn_implementation": "Leave it out: padless chooses the attention kernel for packed sequences itself.",
    "output_dir": "Give `--out`.",
    "args": "padless has no object of arguments. Give each option by itself, such as `--lr 1e-4`.",
    "do_train": "Leave it out: `padless train` always trains, and `padless eval` only evaluates.",
    "do_predict": "Use `padless generate` or `padless translate` on the saved model.",
    "data_seed": "Give `--seed`, which also sets the order of the data.",
    "full_determinism": "padless has no such switch. The data's order, new weights and dropout follow `--seed`.",
    # The data.
    "train_dataset train_file dataset": "Give `--data`.",
    "dataset_name": "Give `--data`, which takes files, folders and URLs, and not the name of a dataset.",
    "dataset_text_field": "Give `--text-field`.",
    "formatting_func": "Give `--templates`, or a Python file as `--transform`. Common layouts need neither.",
    "dataset_num_proc num_proc preprocessing_num_workers": "Give `--workers`.",
    "dataset_kwargs remove_unused_columns label_names": (
        "Leave it out: padless finds the fields to train on, tokenized ones too. To choose them, give `--text-field` "
        "or `--shape`."
    ),
    "data_collator": "padless takes no collator: it packs the batches itself. For masked tokens, give `--task masked`.",
    "mlm_probability": "Give `--mask-rate`.",
    "packing eval_packing packing_strategy padding_free pad_to_multiple_of pad_token": (
        "Leave it out: padless packs sequences by itself, with no padding and no attention between them."
    ),
    "group_by_length length_column_name": "Leave it out: nothing is padded, so grouping by length would save nothing.",
    "shuffle_dataset train_sampling_strategy": "The data is shuffled, unless you give `--no-shuffle`.",
    "max_seq_length block_size cutoff_len sequence_len": "Give `--max-length`.",
    "truncation_mode": "padless has no such choice: beyond `--max-length` a document is split, and a chat cut.",
    "assistant_only_loss completion_only_loss": (
        "Leave it out: only the answers are trained by default. To train every token, give `--train-on all`."
    ),
    "chat_template_path": "Give a Jinja file as `--chat-template`.",
    "chat_template_kwargs": "Give `--template-args`.",
    "eos_token": "For documents, give `--document-end`. A chat's stop token comes from its template.",
    "sample_by line_by_line": "Give `--text-unit`, such as `--text-unit line`.",
    "streaming": "Give `--stream`.",
    "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
    "dataloader_multiprocessing_context dataloader_in_order dataloader_drop_last": (
        "Leave it out: padless has no DataLoader, and reads its batches ahead by itself."
    ),
    # The batch size and the length of the run.
    "per_device_train_batch_size per_gpu_train_batch_size train_batch_size global_batch_size batch_size": (
        "Give the batch size of a whole step, over all devices and gradient accumulation: `--step-examples` in "
        "sequences, or `--step-tokens` in tokens."
    ),
    "tokens_per_batch max_tokens_per_batch mini_batch_words": "Give `--step-tokens`.",
    "gradient_accumulation_steps": (
        "Gradient accumulation is automatic. Give the batch size of a whole step as `--step-examples` or "
        "`--step-tokens`. If memory runs out, lower `--micro-tokens`."
    ),
    "micro_batch_size per_device_eval_batch_size auto_find_batch_size": (
        "padless chooses the size of a forward pass by itself. To set it, give `--micro-tokens`."
    ),
    "num_train_epochs num_epochs max_epochs": "Give `--epochs`.",
    "max_steps num_steps train_steps max_updates": "Give `--steps`.",
    # The optimizer and the loss.
    "learning_rate": "Give `--lr`.",
    "lr_scheduler_type lr_scheduler": "Give `--schedule`, such as `--schedule linear`.",
    "lr_scheduler_kwargs": "Each setting of a schedule is an option, such as `--decay-steps`, `--end-lr` or `--power`.",
    "warmup_ratio": "Give `--warmup-steps`: the ratio times the run's steps, which `padless inspect` shows.",
    "optim": "Give `--optimizer`, which is AdamW by default. For 8-bit AdamW, give `--optimizer-dtype 8bit`.",
    "optim_args optim_target_modules optimizers optimizer_cls_and_kwargs": (
        "padless builds the optimizer itself, from `--optimizer`, `--lr`, `--betas`, `--eps` and `--weight-decay`."
    ),
    "adam_beta1 adam_beta2": "Give both together, such as `--betas 0.9 0.999`.",
    "adam_epsilon": "Give `--eps`.",
    "max_grad_norm": "Give `--clip-norm`.",
    "ema exponential_smoothing": "Give `--smoothing`.",
    "label_smoothing_factor": "Give `--label-smoothing`.",
    "average_tokens_across_devices": "Leave it out: the loss is always the mean over a whole step, on all devices.",
    "compute_loss_func": "For another loss, give `padless.Trainer` a `padless.Task` of your own.",
    "loss_type": "For a preference loss, give `--task preference` and `--loss`. Any other is a `Task` of your own.",
    "ref_model": "Give `--reference-model`, or leave it out for the starting model.",
    "precompute_ref_log_probs": "Leave it out: the reference always runs once, and its results are cached.",
    "router_aux_loss_coef": "Give `--balance-loss`.",
    "neftune_noise_alpha": "padless has no NEFTune. Leave it out.",
    # LoRA.
    "peft_config use_peft": (
        "Give `--lora-rank`, with `--lora-alpha` and `--lora-dropout`. For other settings, give `padless.Trainer` a "
        "PEFT model."
    ),
    "lora_r": "Give `--lora-rank`.",
    "lora_target_modules target_modules target_parameters": "Give `--lora-targets`.",
    "lora_modules_to_save": "Give `--modules-to-save`.",
    "use_rslora": "Give `--rslora`.",
    "quantization_config load_in_4bit qlora": "Give `--frozen-dtype 4bit`, with `--lora-rank`.",
    "load_in_8bit": "padless has no 8-bit weights. Give `--frozen-dtype 4bit` or `--frozen-dtype bf16`.",
    # Devices and memory.
    "bf16 bf16_full_eval": "Give `--precision bf16`, which is the default where the device has it.",
    "fp16 fp16_full_eval": "Give `--precision fp16`.",
    "tf32": "padless has no such switch. `--precision` chooses the arithmetic.",
    "dtype torch_dtype": "Give `--precision` for the arithmetic, and `--save-dtype` for the saved weights.",
    "use_cpu no_cuda": "Give `--device cpu`.",
    "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing_kwargs": (
        "Give `--activation-checkpointing`, and perhaps `--activation-checkpointing-mode selective`."
    ),
    "activation_offloading": "padless offloads nothing. To save memory, give `--activation-checkpointing`.",
    "torch_compile torch_compile_backend torch_compile_mode": "Give `--compile`, which has no settings.",
    "use_liger_kernel liger_kernel_config": (
        "padless uses no Liger kernels. Leave it out: its own loss is computed in chunks, which saves that memory."
    ),
    "use_cache torch_empty_cache_steps skip_memory_metrics debug": "padless has no such setting. Leave it out.",
    "fsdp fsdp_config": "For FSDP, give `--shard`. For hybrid sharding, give `--shard-size`.",
    "deepspeed": "padless does not use DeepSpeed. `--shard` spreads weights and optimizer state as ZeRO-3 does.",
    "parallelism_config": "For context parallelism, give `--context-parallel`. For FSDP, give `--shard`.",
    "accelerator_config local_rank ddp_backend ddp_timeout ddp_bucket_cap_mb "
    "ddp_broadcast_buffers ddp_find_unused_parameters ddp_static_graph": (
        "Leave it out: under torchrun, padless sets up data parallelism by itself."
    ),
    # Evaluation.
    "eval_dataset validation_file do_eval": "Give `--eval-data`, or hold some data out with `--eval-fraction`.",
    "eval_steps": "Give `--eval-every`.",
    "eval_strategy evaluation_strategy eval_on_start eval_delay": (
        "Held-out data is evaluated before and after training. To evaluate in between, give `--eval-every`, in steps."
    ),
    "compute_metrics preprocess_logits_for_metrics include_for_metrics batch_eval_metrics prediction_loss_only": (
        "Loss, perplexity and accuracy are always computed. For other metrics, write a `padless.Callback`, or a task "
        "of your own."
    ),
    "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object": (
        "Leave it out: evaluation keeps sums, and no logits."
    ),
    "load_best_model_at_end metric_for_best_model greater_is_better": (
        "Give `--select`, such as `--select loss`. padless knows which way each metric improves."
    ),
    "early_stopping_patience": "Give `--early-stopping`.",
    "num_beams generation_num_beams": "Give `--beam-size`.",
    "normalize": "Give `--length-penalty`.",
    # Checkpoints.
    "save_steps": "Give `--save-every`.",
    "save_strategy": (
        "Checkpoints are saved by the clock (`--save-minutes`) or by steps (`--save-every`). For none, give "
        "`--keep-last 0`."
    ),
    "save_total_limit": "Give `--keep-last`.",
    "save_only_model": "A checkpoint always has the optimizer's state. For only the final model, give `--keep-last 0`.",
    "save_on_each_node": "padless has no such setting. Give an `--out` that all nodes reach.",
    "enable_jit_checkpoint": "Leave it out: SIGTERM always saves a checkpoint.",
    "resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint": (
        "Leave it out: with the same `--out`, a run resumes by itself. To fork another run, give `--from-checkpoint`."
    ),
    "overwrite_output_dir": "padless never overwrites a run. Delete its folder, or give another `--out`.",
    "push_to_hub hub_model_id hub_token hub_private_repo hub_strategy hub_always_push hub_revision": (
        "padless pushes nothing to the Hub. Upload the run's `model` folder with `hf upload`."
    ),
    # Logging.
    "logging_steps logging_strategy logging_first_step logging_dir logging_nan_inf_filter log_on_each_node "
    "include_num_input_tokens_seen": (
        "Leave it out: every step is logged, to metrics.jsonl in the run's folder and to any `--trackers`."
    ),
    "log_level log_level_replica disable_tqdm": (
        "padless has no such setting. In Python, its messages go to the logger `padless`."
    ),
    "report_to": "Give `--trackers`, such as `--trackers wandb`.",
    "run_name project": "A run is named after its `--out`. For a project, set WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME.",
    "trackio_space_id trackio_bucket_id trackio_static_space_id": "padless has no Trackio. `--trackers` names others.",
    # Other commands.
    "examples": "Give `--limit`.",
    "type model_type": "Give `--kind`.",
}
ADVICE_BY_NAME = {name: sentence for names, sentence in ADVICE.items() for name in names.split()}

_OPTION = re.compile(r"`(?P<flag>--[\w-]+)(?P<words>[^`]*)`")


def advice_for(name: str, options: Iterable[Leaf], spelling: Spelling) -> str | None:
    """Return what to say in place of `name`, or None if the name is unknown or its answer needs other `options`."""
    sentence = ADVICE_BY_NAME.get(name)
    if sentence is None:
        return None
    by_flag = {}
    for leaf in options:
        by_flag[leaf.flag] = leaf
        by_flag["--no-" + leaf.flag.removeprefix("--")] = leaf
    if any(mention["flag"] not in by_flag for mention in _OPTION.finditer(sentence)):
        return None

    def respell(mention: re.Match[str]) -> str:
        return _spell(by_flag[mention["flag"]], mention["flag"], mention["words"].split(), spelling)

    return _OPTION.sub(respell, sentence)


def _spell(leaf: Leaf, flag: str, words: list[str], spelling: Spelling) -> str:
    """Return a flag and the words after it as the asker would type them."""
    if spelling == "flag":
        return " ".join([flag, *words])
    if leaf.kind is bool:
        value = str(flag == leaf.flag)
        words = [value if spelling == "keyword" else value.lower()]
    elif spelling == "keyword":
        words = [word if re.fullmatch(r"[\d.e-]+", word) else json.dumps(word) for word in words]
    if not words:
        return f"`{leaf.keyword}`"
    value = f"[{', '.join(words)}]" if leaf.takes_many else words[0]
    if spelling == "keyword":
        return f"`{leaf.keyword}={value}`"
    return f"`{leaf.keyword}: {value}`"
