"""What the schedulers of both servers must make of a prompt alike."""

from typing import Any

from kvferry.vllm import _model, _ticket
from kvferry.vllm._media import Media


class Prompts:
    """Belongs to the scheduler's thread."""

    def __init__(self, config: Any) -> None:
        self._left_to_decode = _model.tokens_left_to_decode(config)
        self.media = Media()
        self.unknown_adapters: set[str] = set()
        """Paths. The decode server prefills their requests."""

    def tokens_to_hand_over(self, request: Any) -> int:
        return max(0, int(request.num_prompt_tokens) - self._left_to_decode)

    def knows_adapter(self, request: Any) -> bool:
        return adapter_path(request) not in self.unknown_adapters

    def digests(self, request: Any, num_tokens: int) -> tuple[bytes, ...]:
        return _ticket.prompt_digests(request, num_tokens, self.media.digests(request))


def adapter_path(request: Any) -> str | None:
    return None if request.lora_request is None else str(request.lora_request.lora_path)
