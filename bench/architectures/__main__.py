"""python -m bench.architectures [MODEL_TYPE ...]

Without names it sweeps them all, and writes the table in docs/. It fails if any is wrong.
"""

import argparse
import os
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "transformers-models.md"


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    chosen = parser.parse_args().model_types
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch a part of themselves

    import transformers

    from bench.architectures import report, sweep

    if unknown := set(chosen) - set(sweep.MODEL_TYPES):
        parser.error(f"transformers has no causal model of the type {min(unknown)!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for model_type in chosen or sweep.MODEL_TYPES:
        results.append(sweep.examine(model_type))
        print(*results[-1], sep="  ", flush=True)
    print(report.summary(results))
    if not chosen:
        PAGE.write_text(report.page(results), encoding="utf-8")
    return int(any(result.outcome == sweep.WRONG for result in results))


if __name__ == "__main__":
    sys.exit(main())
