"""Join the results of several commands. A later run of an engine on a model replaces an earlier."""

import argparse
import json
from pathlib import Path

from bench.engine.report import DEFAULTS, FORMAT, Json, load


def join(records: list[Json]) -> Json:
    """One record has one set of settings, so the runs that a setting bears on must agree in it."""
    latest = {
        (run["engine"], run["model"]): (run, record) for record in records for run in record["runs"]
    }
    settings: Json = {}
    for run, record in latest.values():
        for name in "scale", "peer_options" if run["engine"].startswith("vllm") else "options":
            if settings.setdefault(name, record[name]) != record[name]:
                raise ValueError(f"the runs differ in {name}: {settings[name]} and {record[name]}")
    return {"format": FORMAT, **DEFAULTS | settings, "runs": [run for run, _ in latest.values()]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engine.join", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files from python -m bench.engine")
    parser.add_argument("--output", type=Path, required=True, help="it may be one of them")
    args = parser.parse_args()
    try:
        joined = join([load(path) for path in args.results])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    args.output.write_text(json.dumps(joined, indent=1) + "\n")


if __name__ == "__main__":
    main()
