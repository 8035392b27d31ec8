# DeepSeek-V4-Flash on one MI300X, with more KV cache in CPU memory.
services:
  vllm:
    extends: { file: common.yaml, service: rocm }
    environment:
      # V4 cannot run on gfx942 without it, and with VLLM_KIMI_BACKEND=stock the plugin would not set it.
      VLLM_ROCM_USE_AITER: "1"
    # The KV cache in CPU memory is pinned.
    ulimits: { memlock: -1 }
    command:
      - deepseek-ai/DeepSeek-V4-Flash
      - --max-model-len=auto
      - --kv-cache-dtype=fp8
      # Each request reserves window and compressor state for a whole batch, so this decides how many fit.
      - --max-num-batched-tokens=${MAX_BATCHED_TOKENS:-4096}
      - --kv-offloading-size=${CPU_KV_GIB:-64}
      - --tokenizer-mode=deepseek_v4
      - --tool-call-parser=deepseek_v4
      - --reasoning-parser=deepseek_v4
      - --enable-auto-tool-choice
      # For example {"method": "mtp", "num_speculative_tokens": 1}
      - --speculative-config=${SPECULATIVE_CONFIG:-None}

volumes: { models: , vllm-cache: , triton-cache: , tuning: }
