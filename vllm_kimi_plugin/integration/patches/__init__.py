"""Every change that the plugin makes to vLLM's modules, and every private name that it uses. See docs/patches.md.

`hooks` installs the patches through `after_import`, with `gauges`, `overlays` and `ray_workers`. `probes` finds out
whether vLLM has changed, and `compat` then steps aside. `temporary` makes changes that are taken back.
"""
