# Kimi K2.5 on 8 x MI325X.
services:
  vllm:
    extends: { file: common.yaml, service: rocm }
    command:
      - moonshotai/Kimi-K2.5
      - --tensor-parallel-size=8
      - --max-model-len=auto
      - --mm-encoder-tp-mode=data
      - --trust-remote-code
      - --tool-call-parser=kimi_k2
      - --reasoning-parser=kimi_k2
      - --enable-auto-tool-choice

volumes: { models: , vllm-cache: , triton-cache: , aiter-cache: , tuning: }
