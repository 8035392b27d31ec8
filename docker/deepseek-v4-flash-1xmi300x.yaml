# DeepSeek-V4-Flash on one MI300X, with more KV cache in CPU memory.
services:
  vllm:
    extends: { file: common.yaml, service: rocm }
    command:
      - deepseek-ai/DeepSeek-V4-Flash
      - --max-model-len=auto
      - --kv-offloading-size=${CPU_KV_GIB:-64}
      - --tokenizer-mode=deepseek_v4
      - --tool-call-parser=deepseek_v4
      - --reasoning-parser=deepseek_v4
      - --enable-auto-tool-choice
      # For example {"method": "mtp", "num_speculative_tokens": 1}
      - --speculative-config=${SPECULATIVE_CONFIG:-None}

volumes: { models: , vllm-cache: , triton-cache: , tuning: }
