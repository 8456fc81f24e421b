"""The engine's options as flags, for every command that starts an engine."""

import argparse
from typing import Any

from pagedkv.errors import InvalidArgumentError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A `bool` gives both --name and --no-name. The engine checks the values and holds the defaults.
_OPTIONS: dict[str, tuple[type, str]] = {
    "tokenizer": (str, "hub name or folder, if not the model's"),
    "revision": (str, "branch, tag or commit on the hub"),
    "device": (str, "cpu, cuda or cuda:N (default: a GPU if there is one)"),
    "dtype": (str, "auto, float32, float16 or bfloat16"),
    "load_format": (str, "auto, or dummy for random weights"),
    "model_impl": (str, "auto, native for our own decoder, or transformers for its code"),
    "trust_remote_code": (bool, "run model code that comes with the checkpoint"),
    "quantization": (str, "fp8 quantises the weights while loading"),
    "tensor_parallel_size": (int, "GPUs or processes that each hold a part of the model"),
    "distributed_timeout_seconds": (float, "a longer step means a lost rank (default: 120)"),
    "block_size": (int, "tokens in a block of the cache"),
    "num_blocks": (int, "size of the cache in blocks"),
    "kv_cache_memory_bytes": (int, "size of the cache in bytes"),
    "gpu_memory_utilization": (float, "share of the GPU's memory to use"),
    "max_model_len": (int, "most tokens in a prompt and its output together"),
    "max_num_seqs": (int, "most sequences in a step"),
    "max_num_batched_tokens": (int, "most tokens in a step"),
    "enable_prefix_caching": (bool, "reuse the blocks of equal prefixes (default: on)"),
    "share_prefixes": (bool, "attend once to a prefix that rows have in common (default: on)"),
    "kv_cache_dtype": (str, "auto, or fp8 for twice the tokens at some loss"),
    "calculate_kv_scales": (bool, "calibrate an fp8 cache's scales at start-up"),
    "kv_offloading_size": (float, "GiB of host memory for blocks that leave the cache"),
    "kv_store": (str, "a folder that keeps blocks across runs, and that processes can share"),
    "kv_store_size": (float, "GiB that the --kv-store folder may hold (default: 16)"),
    "max_pinned_share": (float, "share of the cache that pins may hold (default: 0.5)"),
    "admission_policy": (str, "module:Class that orders the waiting requests"),
    "eviction_policy": (str, "module:Class that orders the eviction of cached blocks"),
    "deterministic": (bool, "give a seeded request the same bits in any batch"),
    "logprobs_mode": (str, "raw_logprobs, or processed_logprobs: after temperature and filters"),
    "speculative_config": (str, 'JSON for speculative decoding, such as {"method": "ngram"}'),
    "attention_backend": (str, "one of those that `pagedkv info` lists"),
    "enforce_eager": (bool, "use no CUDA graphs"),
    "use_tqdm_on_load": (bool, "show start-up's progress on a terminal (default: on)"),
    "generation_config": (str, "auto: use the checkpoint's sampling defaults"),
    "chat_template": (str, "a Jinja template or its file, if not the model's"),
    "allow_special_tokens_in_messages": (bool, "read control tokens in users' and tools' text"),
}
_SAMPLED_OPTIONS: dict[str, tuple[type, str]] = {
    "sampled_attention": (str, "prop or flash: approximate attention in long decodes"),
    "sampled_num_samples": (int, "with --sampled-attention: values read for each head"),
    "sampled_min_length": (int, "with --sampled-attention: shorter sequences stay exact"),
}
_METAVARS = {str: "NAME", int: "N", float: "X"}


def add_flags(group: Any, options: dict[str, tuple[type, str]]) -> None:
    """Add a flag for each `name: (type, help)` to a parser or one of its groups."""
    for name, (kind, description) in options.items():
        flag = "--" + name.replace("_", "-")
        if kind is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=description)
        else:
            group.add_argument(flag, type=kind, metavar=_METAVARS[kind], help=description)


def given_flags(arguments: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    """The values of those flags that have one."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    group.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help='hub name, folder, or "toy", which needs no download (default: %(default)s)',
    )
    add_flags(group, _OPTIONS | _SAMPLED_OPTIONS)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for an engine, without `arguments.model`."""
    options = given_flags(arguments, list(_OPTIONS))
    if sampled := given_flags(arguments, list(_SAMPLED_OPTIONS)):
        options["sampled_attention"] = _sampled_attention(sampled)
    return options


def _sampled_attention(flags: dict[str, Any]) -> Any:
    from pagedkv import SampledAttention  # loads torch, which --help should not wait for

    settings = {name.removeprefix("sampled_"): value for name, value in flags.items()}
    if "attention" not in settings:
        raise InvalidArgumentError(f"--{min(flags).replace('_', '-')} needs --sampled-attention")
    try:
        return SampledAttention(settings.pop("attention"), **settings)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"--sampled-attention: {error}") from None
