"""A vLLM plugin that keeps experts 4-bit in memory, reads them exactly at decode, and as FP8 at prefill.

A server runs `integration`, which asks `selection` what to do and builds layers on `kernels`. `formats` and `models`
describe a checkpoint, and `tuning` has tile configs and measurements. `cli` and `tools` are for everything else.
"""

from vllm_kimi_plugin import old_names

__version__ = "0.1.0"

old_names.install()


def register() -> None:
    """Install the plugin in vLLM. This is the `vllm.general_plugins` entry point, and is safe to call twice."""
    from vllm_kimi_plugin.integration.patches.hooks import install
    from vllm_kimi_plugin.settings import read_settings

    settings = read_settings()
    install()
    if settings.dry_run:
        from vllm_kimi_plugin.tools.dryrun.engine import install_dry_run

        install_dry_run()


def dry_run_platform() -> str | None:
    """Return the CPU platform in a dry run, and otherwise None. This is the `vllm.platform_plugins` entry point."""
    from vllm_kimi_plugin.settings import dry_run_requested

    if not dry_run_requested():
        return None
    from vllm_kimi_plugin.tools.dryrun.environment import enter_dry_run

    enter_dry_run()
    return "vllm.platforms.cpu.CpuPlatform"
