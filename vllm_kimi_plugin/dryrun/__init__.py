"""The real engine on a CPU, with a GPU's choices. Imported only when VLLM_KIMI_DRY_RUN is set."""
