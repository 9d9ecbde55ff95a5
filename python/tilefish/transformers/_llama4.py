"""Llama 4's block of experts. transformers' own sends every token through every expert."""

from typing import Any

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class Llama4RoutedMoe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> Any:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)  # the scores of the experts not chosen are 0
        weights, chosen = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, chosen, weights), logits
