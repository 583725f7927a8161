"""Prints, as Markdown tables, ratios against peers that are timed in the same run."""

import argparse
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

# Lazy, so that a timed subprocess imports only what it uses.
lazy import calls
lazy import copies
lazy import epoch
lazy import jax
lazy import masks
lazy import others
lazy import rules
lazy import serving
lazy import speech_clips
lazy import steps
lazy import streams
lazy import tiles
lazy import windows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        help="by default all; see docs/performance.md",
    )
    parser.add_argument("--chart", type=Path, help="draw the copies to this file")
    parser.add_argument("--stream-chart", type=Path, help="draw the streams to this file")
    args = parser.parse_args()
    parts: dict[str, Callable[[], None]] = {
        "copies": partial(copies.run, args.chart),
        "windows": windows.run,
        "others": others.run,
        "steps": steps.run,
        "calls": calls.run,
        "warm": epoch.run_warm,
        "epoch": epoch.run,
        "streams": partial(streams.run, args.stream_chart),
        "steady": streams.run_steady,
        "serving": serving.run,
        "rules": rules.run,
        "masks": masks.run,
        "tiles": tiles.run,
        "speech": speech_clips.run,
    }
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is called {min(unknown)}")
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "einops"))
    print(f"# Python {platform.python_version()}, {versions}, on {jax.devices()[0].device_kind}")
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
