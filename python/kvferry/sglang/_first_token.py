"""The first token and its metadata, which go from a row of SGLang's tables to a row of theirs."""

import base64
import json
from typing import Any

import torch

_ROOM = "bootstrap_room"


class FirstTokens:
    """Rows travel by name and without their closing zeros, so the tables may differ in width."""

    def __init__(self, tables: Any) -> None:
        tensors = {name: t for name, t in vars(tables).items() if isinstance(t, torch.Tensor)}
        if not all(tensor.is_cpu for tensor in tensors.values()):
            raise ValueError("kvferry does not support SGLANG_MOONCAKE_CUSTOM_MEM_POOL")
        self._bytes = {name: tensor.view(torch.uint8).numpy() for name, tensor in tensors.items()}
        self._blanks = {name: table[0].copy() for name, table in self._bytes.items()}
        self._ids = tables.output_ids.numpy()
        self._rooms = tables.bootstrap_room.numpy()
        self._tables = tables

    def take(self, row: int) -> dict[str, Any]:
        """Clears the row, of which the next request might write only a part."""
        found: dict[str, Any] = {"id": int(self._ids[row, 0]), "rows": {}}
        for name, table in self._bytes.items():
            if name != _ROOM:
                found["rows"][name] = base64.b64encode(table[row].tobytes().rstrip(b"\0")).decode()
        self._clear(row)
        return found

    def put(self, row: int, first_token: dict[str, Any], req: Any, logprobs: object) -> None:
        """Another engine's sender gives only the id, and the router then has the `logprobs`."""
        self._clear(row)
        for name, text in first_token.get("rows", {}).items():
            data, table = base64.b64decode(text), self._bytes.get(name)
            if table is not None:
                if len(data) > table.shape[1]:
                    raise ValueError(f"the first token's {name} is longer than this server's")
                table[row] = memoryview(data.ljust(table.shape[1], b"\0"))
        self._ids[row, 0] = first_token["id"]
        if req.return_sampling_mask and "output_token_sampling_mask_len" not in first_token.get(
            "rows", {}
        ):
            raise ValueError("the prefill server gave no sampling mask for the first token")
        if req.return_logprob and "rows" not in first_token:
            self._put_logprobs(row, first_token["id"], logprobs, req.logprob.top_logprobs_num)
        self._rooms[row, 0] = req.bootstrap_room

    def _put_logprobs(self, row: int, token: int, logprobs: Any, count: int) -> None:
        """`logprobs` is JSON: a token and its figure, for the sampled and each likeliest."""
        tables = self._tables
        try:
            figures = {int(other): float(figure) for other, figure in json.loads(logprobs)}
            best = sorted(figures, key=figures.__getitem__, reverse=True)[:count]
            tables.output_token_logprobs_idx[row, 0] = token
            tables.output_token_logprobs_val[row, 0] = figures[token]
            tables.output_top_logprobs_idx[row, :count] = torch.tensor(best)
            tables.output_top_logprobs_val[row, :count] = torch.tensor([figures[t] for t in best])
        except (KeyError, OverflowError, RuntimeError, TypeError, ValueError):
            raise ValueError("nobody gave the first token's log-probabilities") from None

    def _clear(self, row: int) -> None:
        for name, table in self._bytes.items():
            table[row] = self._blanks[name]
