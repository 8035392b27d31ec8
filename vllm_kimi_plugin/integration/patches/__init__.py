"""Every change that the plugin makes to vLLM's modules, and every private name that it uses. See docs/dev/patches.md.

`hooks` installs the patches through `after_import`, with `gauges`, `overlays`, `ray_workers` and `weight_updates`.
`names` lists what the plugin uses of vLLM, and `versions` what differs between releases. `probes` finds out what this
vLLM lacks, and `compat` then does without it or steps aside. `temporary` makes changes that are taken back.
"""
