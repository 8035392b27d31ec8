# Kimi K2.6 in NVFP4 on 8 x H200.
services:
  vllm:
    extends: { file: common.yaml, service: cuda }
    command:
      - nvidia/Kimi-K2.6-NVFP4
      - --tensor-parallel-size=8
      - --max-model-len=auto
      - --mm-encoder-tp-mode=data
      - --trust-remote-code
      - --tool-call-parser=kimi_k2
      - --reasoning-parser=kimi_k2
      - --enable-auto-tool-choice

volumes: { models: , vllm-cache: , triton-cache: , humming-cache: , tuning: }
