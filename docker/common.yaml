# What the compose files here extend.
services:
  base:
    ipc: host
    # Reaps the workers of an engine that died.
    init: true
    restart: unless-stopped
    # Unpinning a large KV cache may outlast Docker's 10 seconds.
    stop_grace_period: 2m
    # RDMA's buffers and a KV cache in CPU memory are pinned.
    ulimits: { memlock: -1 }
    logging:
      options: { max-size: 100m, max-file: "5" }
    ports:
      - "${VLLM_PUBLISH_ADDRESS:-127.0.0.1}:${VLLM_PUBLISH_PORT:-8000}:8000"
    environment:
      VLLM_API_KEY: "${VLLM_API_KEY:?set VLLM_API_KEY to the key that clients must send}"
      VLLM_NO_USAGE_STATS: "1"
      TRITON_CACHE_DIR: /root/.cache/triton
      # These pass through from the host where they are set.
      HF_TOKEN:
      VLLM_KIMI_BACKEND:
      VLLM_NVFP4_GEMM_BACKEND:
      VLLM_KIMI_PRECISION:
      VLLM_KIMI_MEASURE:
      VLLM_KIMI_SELF_CHECK:
      VLLM_KIMI_AITER_TABLES:
      VLLM_KIMI_DISABLED_OVERLAYS:
      VLLM_KIMI_RECEIPT:
      VLLM_KIMI_DATA_DIR:
      VLLM_KIMI_DRY_RUN:
      VLLM_KIMI_DRY_RUN_KERNELS:
    volumes:
      - models:/root/.cache/huggingface
      - vllm-cache:/root/.cache/vllm
      - triton-cache:/root/.cache/triton
      # A data folder of the host's is mounted at its own path.
      - ${VLLM_KIMI_DATA_DIR:-tuning}:${VLLM_KIMI_DATA_DIR:-/root/.local/share/vllm-kimi}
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
    volumes:
      - humming-cache:/root/.humming
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  rocm:
    extends: base
    image: vllm-kimi:rocm
    build: { context: .., dockerfile: docker/Dockerfile.rocm }
    environment:
      AITER_REBUILD:
    volumes:
      - aiter-cache:/root/.aiter
    devices: [/dev/kfd, /dev/dri]
    group_add: [video]
    # ROCm maps memory with system calls that Docker's default profile refuses.
    security_opt: ["seccomp=unconfined"]
