# DeepSeek-V4-Flash on one MI300X, with more KV cache in CPU memory.
# The revision and the limits are those that Ryan Zhou published for deepseek-v4-flash-mi300x.
services:
  vllm:
    extends: { file: common.yaml, service: rocm }
    environment:
      # V4 cannot run on gfx942 without it, and with VLLM_KIMI_BACKEND=stock the plugin would not set it.
      VLLM_ROCM_USE_AITER: "1"
    command:
      - ${V4_MODEL:-deepseek-ai/DeepSeek-V4-Flash-0731}
      - --revision=${V4_REVISION:-7872f01b1d1fe23eabc4c98b48bffcef5a386062}
      - --max-model-len=262144
      - --kv-cache-dtype=fp8
      - --block-size=256
      # What is left beside the weights and DSpark's.
      - --kv-cache-memory-bytes=${GPU_KV_BYTES:-20000000000}
      - --kv-offloading-size=${CPU_KV_GIB:-96}
      - --max-num-seqs=64
      # Each request reserves window and compressor state for a whole batch, so this decides how many fit.
      - --max-num-batched-tokens=${MAX_BATCHED_TOKENS:-2048}
      # One long prompt must not take the whole batch from those who are decoding.
      - --long-prefill-token-threshold=1024
      - --tokenizer-mode=deepseek_v4
      - --tool-call-parser=deepseek_v4
      - --reasoning-parser=deepseek_v4
      - --enable-auto-tool-choice
      - --enable-prompt-tokens-details
      # docs/containers.md has DSpark's.
      - --speculative-config=${SPECULATIVE_CONFIG:-None}

volumes: { models: , vllm-cache: , triton-cache: , aiter-cache: , tuning: }
