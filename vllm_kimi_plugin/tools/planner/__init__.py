"""The work of `vllm-kimi plan`.

`report` answers a question for a `machine`. It has `search` try the `layouts`, each of which one of the `sources`
turns into a `fit`: the `planner` from the config alone, with `kv_cache` and `drafts`, or else a rehearsal.
`installed_vllm` says what this vLLM lacks, and `command` writes the `vllm serve` command, to which `switches`
may be added. `speed` estimates from the floors in `roofline` how fast a replica serves the user's `demand`.
"""
