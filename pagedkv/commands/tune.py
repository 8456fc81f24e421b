"""Find the fastest kernel settings for a head shape on this GPU, and save them for later runs."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from pagedkv.errors import InvalidArgumentError, PagedKVError

if TYPE_CHECKING:
    from pagedkv.attention.tiles.rules import HeadShape
    from pagedkv.attention.tiles.table import Entry

OPERATORS = ["decode", "prefill"]
MIN_PREFILL_LENGTH = 64  # shorter prompts fill no tile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the head shape, as one GPU sees it").add_argument
    add("--num-heads", type=_positive, required=True, metavar="N", help="query heads")
    add("--num-kv-heads", type=_positive, required=True, metavar="N", help="key and value heads")
    add("--head-dim", type=_positive, required=True, metavar="N", help="size of a key head")
    add("--v-head-dim", type=_positive, metavar="N", help="size of a value head, if it differs")
    add("--mla", action="store_true", help="V is the first --v-head-dim values of K")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")

    add = parser.add_argument_group("the sweep").add_argument
    default = "default: %(default)s"
    add("--operators", nargs="+", choices=OPERATORS, default=OPERATORS, help="default: both")
    add("--block-size", type=_positive, default=16, metavar="N", help=default)
    for name, sizes in [("batch-sizes", [1, 8, 64, 256]), ("lengths", [1, 128, 1024, 4096, 32768])]:
        add(f"--{name}", type=_positive, nargs="+", default=sizes, metavar="N", help=default)
    jobs = min(8, os.cpu_count() or 1)
    add("--jobs", type=_positive, default=jobs, metavar="N", help=f"compiling processes; {default}")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)

    import torch

    from pagedkv.attention import backends
    from pagedkv.attention.tiles import table
    from pagedkv.gpu import runtime
    from pagedkv.tuning.sweep import Sweep

    if not torch.cuda.is_available() or not backends.runs_on("triton", torch.device("cuda")):
        raise PagedKVError("tuning needs a GPU and Triton; see `pagedkv info`")

    from pagedkv.tuning.trials import Trials

    card = runtime.hardware(torch.device("cuda", torch.cuda.current_device()))
    path = table.user_path(card.name)
    table.merge(path, [])  # a damaged or unwritable file should not cost a whole sweep
    batch_sizes, lengths = sorted(set(arguments.batch_sizes)), sorted(set(arguments.lengths))
    with Trials(arguments.jobs) as trials:
        sweep = Sweep(card, _head_shape(arguments), arguments.block_size, trials.time, _log)
        for operator in dict.fromkeys(arguments.operators):
            if operator == "decode":
                entries = sweep.decode(batch_sizes, lengths)
            elif trials.prefill_takes_tiles(sweep.prefill_case(MIN_PREFILL_LENGTH)):
                entries = sweep.prefill(sorted({max(n, MIN_PREFILL_LENGTH) for n in lengths}))
            else:
                _log("prefill: this card has a kernel of its own for the shape, with no settings")
                continue
            table.merge(path, entries)
            print(*map(_describe, entries), f"Saved in {path}", sep="\n")
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.num_heads % arguments.num_kv_heads:
        raise InvalidArgumentError("--num-heads must be a multiple of --num-kv-heads")
    if arguments.mla and not 0 < (arguments.v_head_dim or 0) <= arguments.head_dim:
        raise InvalidArgumentError("--mla needs a --v-head-dim of at most --head-dim")


def _head_shape(arguments: argparse.Namespace) -> "HeadShape":
    import torch

    from pagedkv.attention.tiles.rules import HeadShape

    dtype = getattr(torch, arguments.dtype)
    return HeadShape(
        arguments.num_heads,
        arguments.num_kv_heads,
        arguments.head_dim,
        arguments.v_head_dim or arguments.head_dim,
        dtype,
        torch.float8_e4m3fn if arguments.kv_cache_dtype == "fp8" else dtype,
        arguments.mla,
    )


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _describe(entry: "Entry") -> str:
    size = f"{entry.operator} {entry.batch_size:>4} x {entry.length:<6} {entry.us:>9.1f} us"
    if entry.tiles is None:
        return f"{size}  the built-in rule is best"
    settings = " ".join(f"{name}={value}" for name, value in entry.tiles._asdict().items())
    return f"{size}  {entry.rule_us / entry.us:.2f}x the rule's speed  {settings}"
