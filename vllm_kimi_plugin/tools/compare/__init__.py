"""The work of `vllm-kimi compare`.

`sides` has `run` serve each side of a `command` and take the `steps` in a `session`: `load`, `accuracy` and `probes`.
`record` saves each result. `report` compares them with `statistics`, for the `verdict`, `tables`, `plots` and `page`.
"""
