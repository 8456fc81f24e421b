"""A user's program, for torchrun or on its own: `script.py ranks result model...`."""

import json
import sys
from pathlib import Path

from bench.tensor_parallel import check

if __name__ == "__main__":
    size, result, *models = sys.argv[1:]
    answers = [check.run(model, device="cpu", tensor_parallel_size=int(size)) for model in models]
    with Path(result).open("x") as file:  # only one rank may get here
        json.dump(answers, file)
