"""Time prefill, insert and generate, on random token ids.

python -m maxtrain.inference_microbenchmark CONFIG [key=value ...]
python -m maxtrain.inference_microbenchmark base.yml model_name=llama2-7b tiny=true
"""

from typing import Any

from maxtrain import cli
from maxtrain.api import Config
from maxtrain.config.diffusion import refuse_for_text_command
from maxtrain.runtime import process
from maxtrain.timing.table import format_table

__all__ = ["run_benchmarks"]


def run_benchmarks(config: Config) -> dict[str, Any]:
    """Returns `sizes`, and of the stages asked for, `prefill` and `insert` by length and `autoregressive`."""
    refuse_for_text_command(config)
    cli.start(config)
    from maxtrain.timing.inference import measure

    results = measure(config)
    cli.write_results(config.inference_microbenchmark_log_file_path, results)
    cli.write_results(config.results_file, results)
    return results


def format_results(results: dict[str, Any]) -> str:
    def times(result: dict[str, float], key: str) -> list[str]:
        return [f"{result[key + suffix]:.3f}" for suffix in ("", "_min", "_max")]

    rows = []
    for length, result in results.get("prefill", {}).items():
        rate = f"{result['tflops_per_sec_per_device']:.3g} TFLOP/s/device"
        rows.append(["prefill", str(length), *times(result, "time_in_ms"), rate])
    for length, result in results.get("insert", {}).items():
        rows.append(["insert", str(length), *times(result, "time_in_ms"), ""])
    if step := results.get("autoregressive"):
        tokens = f"{step['global_batch_size']} x {step['context_length']}"
        rate = (
            f"{step['total_throughput_tokens_per_second']:,.0f} tokens/s, "
            f"{step['bw_per_device_GB_per_second']:.1f} GB/s/device"
        )
        rows.append(["generate", tokens, *times(step, "step_in_ms"), rate])
    sizes = results["sizes"]
    footer = (
        f"{sizes['model_params_in_billions']:.3g} billion parameters in {sizes['model_size_in_gb']:.3g} GB; "
        f"the cache takes {sizes['cache_size_in_gb']:.3g} GB"
    )
    if not rows:
        return footer
    return format_table(["stage", "tokens", "median ms", "min", "max", "rate"], rows) + "\n" + footer


def main(argv: list[str]) -> None:
    config = cli.configure(argv, check=refuse_for_text_command)
    results = run_benchmarks(config)
    process.say("\n" + format_results(results))


def run() -> None:
    cli.run(main, __doc__)


if __name__ == "__main__":
    run()
