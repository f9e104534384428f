"""`kvferry proxy`: an OpenAI-compatible front for vLLM servers. See docs/vllm.md."""
