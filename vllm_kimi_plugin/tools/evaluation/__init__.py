"""The work of `vllm-kimi eval`.

`report` starts one of the `runs` for each backend, and compares their logits with `metrics`. A run is `scoring` in a
child, where `scoring_scheduler` feeds the text in `windows`. `notes` says what a result leaves out.
"""
