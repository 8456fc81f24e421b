"""Generate text for prompts from the command line or a file."""

from __future__ import annotations

import argparse
import contextlib
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pagedkv.commands.engine_options import (
    add_engine_arguments,
    add_flags,
    engine_options,
    given_flags,
)
from pagedkv.commands.prompt_file import Record, read_records
from pagedkv.commands.result_files import backup_path, is_regular
from pagedkv.commands.stop_signals import Stopped, StopSignals
from pagedkv.engine.sampling import RequestOutputKind, SamplingParams
from pagedkv.errors import InvalidArgumentError

if TYPE_CHECKING:
    from pagedkv.commands.writers import JsonlWriter, TextWriter
    from pagedkv.engine.llm_engine import LLMEngine

_DEFAULTS: dict[str, Any] = {"max_tokens": 128, "temperature": 0.7}
_SAMPLING_FLAGS: dict[str, tuple[type, str]] = {
    "max_tokens": (int, f"most tokens to generate (default: {_DEFAULTS['max_tokens']})"),
    "min_tokens": (int, "fewest tokens to generate"),
    "temperature": (float, f"0 is greedy (default: {_DEFAULTS['temperature']})"),
    "top_k": (int, "keep only this many tokens"),
    "top_p": (float, "keep only this much probability"),
    "min_p": (float, "drop tokens below this share of the likeliest"),
    "presence_penalty": (float, "subtracted from tokens already generated"),
    "frequency_penalty": (float, "subtracted for each time a token was generated"),
    "repetition_penalty": (float, "above 1, discourages tokens of the prompt and the output"),
    "seed": (int, "makes the draws repeatable"),
    "n": (int, "completions for each prompt"),
    "ignore_eos": (bool, "go on past the end-of-sequence token"),
}
_SAMPLING_KEYS = [*_SAMPLING_FLAGS, "stop"]
_PROMPT_KEYS = ["prompt", "prompt_token_ids", "messages"]
_ECHOED_KEYS = ["id", "metadata", *_PROMPT_KEYS]
_KEYS = {*_SAMPLING_KEYS, *_ECHOED_KEYS, "cache_salt"}
DEFAULT_PROMPT = "Once upon a time"
PROGRESS_DELAY = 2.0  # seconds before the bar appears


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompts", nargs="*", metavar="PROMPT", help=f'(default: "{DEFAULT_PROMPT}")'
    )
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message")
    parser.add_argument("--input", metavar="FILE", help="a prompt a line; - for standard input")
    parser.add_argument(
        "--input-format", choices=["text", "jsonl"], help="(default: by the file's name)"
    )
    parser.add_argument("--output", metavar="FILE", help="JSONL results; - for standard output")
    parser.add_argument("--quiet", action="store_true", help="no progress bar or closing line")
    sampling = parser.add_argument_group("sampling")
    add_flags(sampling, _SAMPLING_FLAGS)
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # Whatever can be checked without the model is checked before the wait for it.
    kind = RequestOutputKind.DELTA if arguments.output is None else RequestOutputKind.FINAL_ONLY
    flags = {**given_flags(arguments, _SAMPLING_KEYS), "output_kind": kind}
    asks_checkpoint = arguments.generation_config == "auto"
    defaults = ({"max_tokens": None} if asks_checkpoint else _DEFAULTS) | flags
    SamplingParams(**defaults)
    records = _records(arguments)
    params = [_sampling_params(record, defaults) for record in records]
    path = _output_path(arguments)
    signals = StopSignals(may_block=not is_regular(path))

    with contextlib.ExitStack() as stack:
        with _noting_untouched(path, signals):
            from pagedkv.engine.llm_engine import LLMEngine

            engine = LLMEngine(arguments.model, **engine_options(arguments))
            stack.callback(engine.shutdown)
            if asks_checkpoint:
                defaults = _DEFAULTS | _checkpoint_defaults(engine) | flags
                params = [_sampling_params(record, defaults) for record in records]
            for index, record in enumerate(records):
                with _blame(record):
                    prompt = _prompt(engine, record.fields, arguments.chat)
                    engine.add_request(str(index), prompt, params[index])
        if not arguments.prompts and arguments.input is None:
            print(f'pagedkv: no prompt or --input; continuing "{DEFAULT_PROMPT}"', file=sys.stderr)
        streams_to_terminal = arguments.output in (None, "-") and sys.stdout.isatty()
        shows_progress = len(records) > 1 and not streams_to_terminal and not arguments.quiet
        with _open_writer(arguments.output, path, records, params, signals) as writer:
            summary = _generate(engine, writer, signals, len(records), shows_progress)
    if not arguments.quiet:
        print(summary, file=sys.stderr)
    return 0


def _checkpoint_defaults(engine: LLMEngine) -> dict[str, Any]:
    """Compared by identity, since a checkpoint may set a value that equals the engine's own."""
    chosen, own = engine.get_default_sampling_params(), SamplingParams()
    values = {name: getattr(chosen, name) for name in _DEFAULTS}
    return {name: value for name, value in values.items() if value is not getattr(own, name)}


def _records(arguments: argparse.Namespace) -> list[Record]:
    if arguments.prompts and arguments.input is not None:
        raise InvalidArgumentError("give either prompts or --input, not both")
    if arguments.input is not None:
        return read_records(arguments.input, arguments.input_format)
    texts = arguments.prompts or [DEFAULT_PROMPT]
    return [Record(f"prompt {index}", {"prompt": text}) for index, text in enumerate(texts)]


@contextlib.contextmanager
def _blame(record: Record) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{record.place}: {error}") from None


def _sampling_params(record: Record, defaults: dict[str, Any]) -> SamplingParams:
    """Check a record's keys, and let its options override the flags. null means not given."""
    with _blame(record):
        for key in record.fields:
            if key not in _KEYS:
                raise InvalidArgumentError(
                    f"the key {key!r} is not supported; the text goes under 'prompt', "
                    "and data of your own under 'id' or 'metadata'"
                )
        given = {key: value for key, value in record.fields.items() if value is not None}
        if sum(key in given for key in _PROMPT_KEYS) != 1:
            raise InvalidArgumentError(f"give exactly one of {', '.join(_PROMPT_KEYS)}")
        if given.get("prompt") == "":
            raise InvalidArgumentError("prompt is empty")
        options = {key: _whole(value) for key, value in _pick(given, _SAMPLING_KEYS).items()}
        options = defaults | options
        options.setdefault("seed", secrets.randbits(63))  # the engine's own repeat in every run
        return SamplingParams(**options)


def _whole(value: Any) -> Any:
    """Data frames write 3 as 3.0 in a column that has gaps."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _prompt(engine: LLMEngine, fields: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    messages = fields.get("messages")
    if is_chat and isinstance(fields.get("prompt"), str):
        messages = [{"role": "user", "content": fields["prompt"]}]
    if messages is None:
        return _pick(fields, ["prompt", "prompt_token_ids", "cache_salt"])
    return engine.chat_prompt(messages) | _pick(fields, ["cache_salt"])


def _pick(fields: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    return {key: fields[key] for key in keys if key in fields}


def _output_path(arguments: argparse.Namespace) -> Path | None:
    if arguments.output in (None, "-"):
        return None
    path = Path(arguments.output).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidArgumentError(f"--output must be a file in a folder that exists, got {path}")
    if arguments.input not in (None, "-"):
        source = Path(arguments.input).expanduser()
        if any(each.is_file() and each.samefile(source) for each in (path, backup_path(path))):
            raise InvalidArgumentError("--output would overwrite --input")
    return path


@contextlib.contextmanager
def _noting_untouched(path: Path | None, signals: StopSignals) -> Iterator[None]:
    """An earlier run's results must not pass for this one's."""
    if path is None:
        yield
        return
    try:
        with signals.held(), signals.allowed():
            yield
    except (KeyboardInterrupt, Stopped):
        print(f"pagedkv: nothing was written to {path}", file=sys.stderr)
        raise


@contextlib.contextmanager
def _open_writer(
    output: str | None,
    path: Path | None,
    records: list[Record],
    params: list[SamplingParams],
    signals: StopSignals,
) -> Iterator[TextWriter | JsonlWriter]:
    from pagedkv.commands.writers import TextWriter, open_jsonl

    if output is None:
        yield TextWriter(sys.stdout, [each.n for each in params])
        return
    echoed = [_pick(record.fields, _ECHOED_KEYS) for record in records]
    with signals.held(), open_jsonl(path, echoed) as writer:
        yield writer
        signals.raise_if_received()


def _generate(
    engine: LLMEngine,
    writer: TextWriter | JsonlWriter,
    signals: StopSignals,
    num_prompts: int,
    shows_progress: bool,
) -> str:
    """Run the engine until it is idle, and return the closing line."""
    from tqdm import tqdm

    start = time.perf_counter()
    stats = engine.stats()
    with tqdm(
        total=num_prompts,
        unit="prompt",
        disable=not shows_progress,
        delay=PROGRESS_DELAY,
        mininterval=0.2 if sys.stderr.isatty() else 5.0,  # a log keeps every redraw
        miniters=0,
    ) as bar:
        while engine.has_unfinished_requests():
            outputs = []
            try:
                with signals.allowed():
                    outputs = engine.step()
            finally:  # a signal may come just as the step returns
                writer.add(outputs)
            stats = engine.stats()
            bar.set_postfix_str(f"{stats.num_generated_tokens:,} tokens", refresh=False)
            bar.update(sum(output.finished for output in outputs))
    seconds, num_tokens = time.perf_counter() - start, stats.num_generated_tokens
    tiers = {"host": stats.num_host_cached_tokens, "store": stats.num_store_cached_tokens}
    below = ", ".join(f"{count:,} from the {tier}" for tier, count in tiers.items() if count)
    return (
        f"{num_tokens:,} tokens in {seconds:.2f} s ({num_tokens / seconds:,.1f} tokens/s); "
        f"cache use: {stats.num_blocks_at_peak:,} of {stats.num_blocks:,} blocks at peak; "
        f"prefix hits: {stats.num_cached_tokens:,} of {stats.num_prompt_tokens:,} prompt tokens"
    ) + (f" ({below})" if below else "")
