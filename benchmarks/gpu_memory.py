"""Compile each H100 recipe for the smallest cluster that it names, and print its memory on one GPU.

    python -m benchmarks.gpu_memory [RECIPE ...] [key=value ...]

Needs the cuda13 extra, and no GPU. Exits 1 if a recipe does not fit, or has a loop of unknown length.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.compiler import compile_step
from maxtrain.runtime.gpu_topology import GPUS_PER_NODE
from maxtrain.timing.table import format_table

RECIPES = Path(__file__).parent.parent / "configs" / "recipes" / "h100"


def smallest_cluster(recipe: str) -> int:
    """In GPUs. The first line of the model's bf16 recipe gives it, and QLoRA's are for one."""
    if recipe.endswith("-qlora"):
        return 1
    model = recipe.rpartition("-")[0]
    text = (RECIPES / f"{model}-bf16.yml").read_text()
    return int(re.match(r"# For (\d+) node", text)[1]) * GPUS_PER_NODE


def main(words: Sequence[str]) -> None:
    known = sorted(path.stem for path in RECIPES.glob("*.yml"))
    overrides = [word for word in words if "=" in word]
    recipes = [word for word in words if "=" not in word] or known
    if not set(recipes) <= set(known):
        sys.exit(f"{__doc__}\nThe recipes are {', '.join(known)}.")
    rows = []
    failed = False
    for recipe in recipes:
        gpus = smallest_cluster(recipe)
        file = str(RECIPES / f"{recipe}.yml")
        results = compile_step(recipe, [file, f"compile_topology=h100-{gpus}", *overrides])
        failed |= not results["fits"] or results["unknown_loops"] > 0
        arguments = results["argument_bytes"] / 1e9
        temporaries = results["temp_bytes"] / 1e9
        sizes = [f"{size:.1f}" for size in (arguments, temporaries, arguments + temporaries)]
        fits = "yes" if results["fits"] else "no"
        rows.append([recipe, str(gpus), *sizes, fits, str(results["unknown_loops"])])
    header = ["recipe", "GPUs", "arguments", "temporaries", "total", "fits", "loops of unknown length"]
    print(format_table(header, rows))
    sys.exit(int(failed))


if __name__ == "__main__":
    main(sys.argv[1:])
