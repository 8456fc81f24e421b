"""Keywords of vLLM's that we do not have, with the values that ask for nothing that we lack.

`None` is such a value for each. The names are those of vLLM 0.26, and older ones that scripts still
pass. This module loads without torch.
"""

import difflib
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from pagedkv.errors import InvalidArgumentError

Harmless = Mapping[str, tuple[object, ...]]

ANY = object()
EMPTY = object()  # an empty dict, or a list of nothing but `None`


def _each(names: str, *values: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), values)


ENGINE: Harmless = {
    # Logs, metrics and names.
    **_each(
        """disable_log_stats disable_log_requests enable_log_requests aggregate_engine_logging
        served_model_name jit_monitor_verbose kv_cache_metrics_sample
        cudagraph_metrics enable_mfu_metrics enable_logging_iteration_details max_log_len
        show_hidden_metrics_for_version""",
        ANY,
    ),
    # Tuning of vLLM's own machinery, which changes no result.
    **_each(
        """swap_space preemption_mode disable_custom_all_reduce disable_async_output_proc
        use_v2_block_manager num_scheduler_steps max_seq_len_to_capture compilation_config
        cudagraph_capture_sizes max_cudagraph_capture_size optimization_level performance_mode
        disable_cascade_attn disable_hybrid_kv_cache_manager prefix_caching_hash_algo
        max_parallel_loading_workers safetensors_load_strategy enable_flashinfer_autotune
        renderer_num_workers max_num_partial_prefills max_long_partial_prefills
        max_context_len_to_capture tokenizer_pool_size tokenizer_pool_type scheduler_delay_factor
        multi_step_stream_outputs""",
        ANY,
    ),
    # Permissions, and settings of features that are refused where they are asked for.
    **_each(
        """code_revision allow_deprecated_quantization max_loras max_lora_rank
        max_cpu_loras lora_dtype fully_sharded_loras lora_extra_vocab_size limit_mm_per_prompt
        language_model_only skip_mm_profiling mm_processor_cache_gb disable_mm_preprocessor_cache
        allowed_local_media_path allowed_media_domains guided_decoding_backend
        structured_outputs_config kv_offloading_backend offload_backend offload_num_in_group
        offload_prefetch_step master_addr master_port data_parallel_backend
        mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode mm_processor_cache_type
        mm_encoder_tp_mode interleave_mm_strings logits_processor_pattern enable_sleep_mode""",
        ANY,
    ),
    **_each(
        """pipeline_parallel_size data_parallel_size data_parallel_size_local
        prefill_context_parallel_size decode_context_parallel_size nnodes stream_interval""",
        1,
    ),
    **_each(
        """cpu_offload_gb offload_group_size long_prefill_token_threshold
        num_lookahead_slots node_rank data_parallel_rank watermark""",
        0,
    ),
    **_each(
        """skip_tokenizer_init enable_lora enable_prompt_adapter enable_prompt_embeds
        enable_mm_embeds enable_expert_parallel enable_eplb enable_dbo
        enable_return_routed_experts disable_sliding_window worker_use_ray
        kv_sharing_fast_prefill kv_cache_metrics numa_bind use_fp64_gumbel engine_use_ray
        enable_reasoning""",
        False,
    ),
    **_each(
        """hf_overrides override_generation_config rope_scaling quantization_config
        mm_processor_kwargs media_io_kwargs logits_processors additional_config
        model_loader_extra_config offload_params attention_config kv_cache_dtype_skip_layers""",
        EMPTY,
    ),
    **_each(
        """download_dir hf_config_path rope_theta speculative_model
        num_speculative_tokens spec_method spec_model spec_tokens pooler_config
        override_pooler_config profiler_config kv_transfer_config kv_events_config
        weight_transfer_config reasoning_config scheduler_cls otlp_traces_endpoint device_ids
        ignore_patterns io_processor_plugin max_num_scheduled_tokens collect_detailed_traces"""
    ),
    **_each("reasoning_parser worker_extension_cls", ""),
    **_each("tokenizer_mode config_format", "auto", "hf"),
    **_each("runner task", "auto", "generate"),
    **_each("worker_cls moe_backend linear_backend", "auto"),
    "convert": ("auto", "none"),
    "distributed_executor_backend": ("uni", "mp"),
    "enable_chunked_prefill": (True,),
    "hf_token": (True,),  # the token that the hub's client has stored
    "scheduling_policy": ("fcfs", "priority"),  # they are the same until a priority is given
}

SAMPLING: Harmless = {
    **_each("skip_clone spaces_between_special_tokens", ANY),  # we never put spaces there
    **_each("flat_logprobs skip_reading_prefix_cache use_beam_search early_stopping", False),
    **_each("logits_processors extra_args logprob_token_ids", EMPTY),
    **_each("guided_decoding truncate_prompt_tokens thinking_token_budget repetition_detection"),
    **_each("output_text_buffer_length routed_experts_prompt_start", 0),
    "length_penalty": (1,),
}

_REQUEST: Harmless = _each("lora_request prompt_adapter_request tokenization_kwargs", EMPTY)
ADD_REQUEST: Harmless = {
    **_REQUEST,
    **_each("arrival_time trace_headers", ANY),
    **_each("prompt_text"),
    "data_parallel_rank": (0,),
}
GENERATE: Harmless = {
    **_REQUEST,
    **_each("mm_processor_kwargs guided_options_request", EMPTY),
    **_each("prompt_token_ids"),
}
CHAT: Harmless = {**GENERATE, "chat_template_content_format": ("auto", "string")}
PROMPT: Harmless = {
    **_each("multi_modal_data multi_modal_uuids mm_processor_kwargs", EMPTY),
    **_each("prompt_embeds token_type_ids prompt_token_offsets"),
}
RESET: Harmless = {**_each("reset_connector", ANY), **_each("device")}
FROM_ENGINE_ARGS: Harmless = {
    **_each("usage_context enable_multiprocessing start_engine_loop", ANY),
    **_each("stat_loggers", EMPTY),
}


def take_known(
    what: str, given: Mapping[str, Any], known: Collection[str], harmless: Harmless
) -> dict[str, Any]:
    """The `known` entries of `given`. One error lists all others that ask for something.

    `what` names an entry in that error, as in "engine option".
    """
    faults = [
        _complaint(name, known, harmless)
        for name, value in given.items()
        if name not in known and not (name in harmless and _is_harmless(value, harmless[name]))
    ]
    if len(faults) == 1:
        raise InvalidArgumentError(f"the {what} {faults[0][0]} is not supported{faults[0][1]}")
    if faults:
        listed = "; ".join(subject + hint for subject, hint in faults)
        raise InvalidArgumentError(f"these {what}s are not supported: {listed}")
    return {name: value for name, value in given.items() if name in known}


def _is_harmless(value: object, accepted: tuple[object, ...]) -> bool:
    if value is None or ANY in accepted:
        return True
    if isinstance(value, Mapping):
        return EMPTY in accepted and not value
    if isinstance(value, list | tuple | set):
        return EMPTY in accepted and all(item is None for item in value)
    return isinstance(value, str | numbers.Real) and value in accepted


def _complaint(name: object, known: Collection[str], harmless: Harmless) -> tuple[str, str]:
    """What is refused, and a hint."""
    if name not in harmless:
        close = difflib.get_close_matches(str(name), [*known, *harmless], n=1, cutoff=0.75)
        return repr(name), f" (did you mean {close[0]!r}?)" if close else ""
    accepted = [repr(each) for each in harmless[str(name)] if each is not EMPTY]
    # The value is not shown: it may be a secret, as `hf_token` is.
    return repr(name), f" (except as {' or '.join(accepted) or 'None'})"
