"""`kvferry proxy`: an OpenAI-compatible front for vLLM and SGLang. See docs/vllm.md."""
