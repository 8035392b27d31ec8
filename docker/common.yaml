# What the compose files here extend.
services:
  base:
    ipc: host
    restart: unless-stopped
    ports:
      - "${VLLM_PUBLISH_ADDRESS:-127.0.0.1}:${VLLM_PUBLISH_PORT:-8000}:8000"
    environment:
      VLLM_API_KEY: "${VLLM_API_KEY:?set VLLM_API_KEY to the key that clients must send}"
      VLLM_NO_USAGE_STATS: "1"
      TRITON_CACHE_DIR: /root/.cache/triton
      # These pass through from the host where they are set.
      HF_TOKEN:
      VLLM_KIMI_BACKEND:
    volumes:
      - models:/root/.cache/huggingface
      - vllm-cache:/root/.cache/vllm
      - triton-cache:/root/.cache/triton
      - tuning:/root/.local/share/vllm-kimi
    healthcheck:
      test: ["CMD", "python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 30s
      timeout: 10s
      retries: 3
      # The first start downloads up to 1.6 TB.
      start_period: 12h

  cuda:
    extends: base
    image: vllm-kimi:cuda
    build: { context: .., dockerfile: docker/Dockerfile.cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  rocm:
    extends: base
    image: vllm-kimi:rocm
    build: { context: .., dockerfile: docker/Dockerfile.rocm }
    devices: [/dev/kfd, /dev/dri]
    group_add: [video]
    # ROCm maps memory with system calls that Docker's default profile refuses.
    security_opt: ["seccomp=unconfined"]
