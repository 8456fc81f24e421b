"""Addressing: strided tensors, heads and pages."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

MAX_PACK = tl.constexpr(4)

# PTX that sorts four fp8 values into the even two and the odd two, and widens one pair to fp16
_WIDEN = (
    "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $1, 0, 0x3120;"
    "mov.b32 {even, odd}, sorted; cvt.rn.f16x2.e4m3x2 $0, %s; }"
)
_WIDEN_EVEN, _WIDEN_ODD = tl.constexpr(_WIDEN % "even"), tl.constexpr(_WIDEN % "odd")


class View(NamedTuple):
    """A tensor [outer, token, head, dim] and its strides. `outer` is a block or a batch row."""

    data: Any
    outer: int
    token: int
    head: int
    dim: int


class Operands(NamedTuple):
    q: View
    k: View
    v: View


class Results(NamedTuple):
    out: View
    lse: View | None
    # [heads], in a tuple of its own. Triton 3.6 forgets the constants of the views, such as a
    # stride of 1, if a kernel's argument has a bare pointer beside them.
    sinks: tuple[Any] | None = None


class Keys(NamedTuple):
    """Where the keys and values of one row lie, and which KV heads a program reads."""

    k: View
    v: View
    tables: Any  # None if each row is one block
    table_stride: Any
    row: Any
    head: Any
    pack_bits: Any  # 2 ** pack_bits heads, from `head` on, take turns in a tile; None means one


class Partials(NamedTuple):
    """Float32 results for parts of rows: [slots, queries * heads, v_tile], and in base 2."""

    out: Any
    lse: Any


@triton.jit
def locate(view: View, outer: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the start of some heads."""
    return view.data + distance(view, outer, token, head)


@triton.jit
def distance(view: View, outer: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """From the tensor's start, in elements. Any one product may pass 2^31."""
    within = tl.cast(head, tl.int64) * view.head + tl.cast(token, tl.int64) * view.token
    return within + tl.cast(outer, tl.int64) * view.outer


@triton.jit
def unpack(source: Keys, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The key and the head at each index of a tile."""
    if source.pack_bits is None:
        keys, heads = index, source.head
    else:
        # In two digits, so that the compiler sees that a thread's indices share the low one.
        high, low = index // MAX_PACK, index % MAX_PACK
        keys = high * (tl.cast(MAX_PACK, tl.int32) >> source.pack_bits)
        keys += low >> source.pack_bits
        heads = source.head + low - (low >> source.pack_bits << source.pack_bits)
    return keys, heads


@triton.jit
def find_keys(
    source: Keys, keys: tl.tensor, valid: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The block and offset of each key."""
    return find_blocks(source, keys, valid, BLOCK_SIZE), find_offsets(source, keys, BLOCK_SIZE)


@triton.jit
def find_blocks(
    source: Keys, keys: tl.tensor, valid: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    if source.tables is None:
        blocks = source.row
    else:
        table = source.tables + source.row.to(tl.int64) * source.table_stride
        positions = keys.to(tl.uint32)  # never negative, and unsigned division is a plain shift
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=valid, other=0)
    return blocks


@triton.jit
def find_offsets(source: Keys, keys: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    return keys if source.tables is None else (keys.to(tl.uint32) % BLOCK_SIZE).to(tl.int32)


@triton.jit
def load_heads(
    view: View,
    heads: tl.tensor,
    valid: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """[heads, SIZE] from element FIRST of each head on, with zeros where there is nothing."""
    pointers, mask = _elements(view, heads, valid, FIRST, SIZE, HEAD_DIM)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def load_pairs(
    heads: tl.tensor, valid: tl.tensor, SIZE: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd elements of contiguous fp8 heads, in fp16: [heads, SIZE / 2] each.

    Tensor cores take V transposed, and shared memory transposes only 16-bit elements in bulk.
    """
    words = tl.multiple_of(heads.to(tl.pointer_type(tl.uint16), bitcast=True), 16)
    pairs = load_heads(View(words, 0, 0, 0, 1), words, valid, 0, SIZE // 2, HEAD_DIM // 2)
    # Given one instruction with two results, Triton 3.8 sends one of them through shared memory.
    return _widen(pairs, _WIDEN_EVEN), _widen(pairs, _WIDEN_ODD)


@triton.jit
def _widen(pairs: tl.tensor, ASM: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(ASM, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)


@triton.jit
def store_heads(
    view: View, heads: tl.tensor, valid: tl.tensor, values: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    pointers, mask = _elements(view, heads, valid, 0, values.shape[1], HEAD_DIM)
    tl.store(pointers, values.to(view.data.dtype.element_ty), mask=mask)


@triton.jit
def _elements(
    view: View,
    heads: tl.tensor,
    valid: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    dims = FIRST + tl.arange(0, SIZE)[None, :]
    mask = valid[:, None]
    if FIRST + SIZE > HEAD_DIM:
        mask = mask & (dims < HEAD_DIM)
    return heads[:, None] + dims.to(tl.int64) * view.dim, mask
