"""What each part can do without. import-linter holds which may import which."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_without(modules, program):
    """Run `program` in a new interpreter, in which importing any of `modules` fails."""
    block = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
    result = subprocess.run(
        [sys.executable, "-c", block + program], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_the_allocator_the_tables_and_the_scheduler_need_no_library():
    run_without(
        ["torch", "triton", "numpy", "transformers"],
        """
from pagedkv.cache import BlockAllocator, BlockTableManager
from pagedkv.scheduler import Scheduler

assert BlockAllocator(4).allocate(2) == [0, 1]
scheduler = Scheduler(
    BlockTableManager(4), max_num_seqs=2, max_num_batched_tokens=8, max_model_len=16
)
scheduler.add("a", [1, 2, 3], max_tokens=1)
step = scheduler.schedule()
assert step.slots == (0, 1, 2)
assert scheduler.commit(step, [4])[0].finish_reason == "length"
""",
    )


def test_attention_needs_only_torch_and_starts_no_cuda_context():
    run_without(
        ["triton", "transformers", "tokenizers", "safetensors", "huggingface_hub"],
        """
import torch
from pagedkv.attention import paged_decode

q, k, v = torch.randn(1, 2, 16), torch.randn(1, 4, 1, 16), torch.randn(1, 4, 1, 16)
out = paged_decode(q, k, v, torch.tensor([[0]]), torch.tensor([3]))
expected = torch.softmax(q[0] @ k[0, :3, 0].T / 4, dim=-1) @ v[0, :3, 0]
torch.testing.assert_close(out[0], expected)
assert not torch.cuda.is_initialized()
""",
    )
