"""An engine that says what a test tells it to, with the log-probs that the real model gives those tokens."""

import torch
from tiny import plain_log_probs

from rlkit.engines import Engine, Generation


class ScriptedEngine(Engine):
    """``reply`` maps the text of a prompt to a text, which gets the end token, or to token ids."""

    def __init__(self, policy, reply):
        super().__init__(policy)
        self.reply, self.waiting, self.answered = reply, [], []

    def abort(self, request):
        self.waiting = [other for other in self.waiting if other is not request]

    def _add(self, request):
        self.waiting.append(request)

    def _load_weights(self):
        pass

    @torch.no_grad()
    def _step(self):
        tokenizer, finished = self.policy.tokenizer, []
        for request in self.waiting:
            ids = self.reply(tokenizer.decode(request.prompt))
            ids = (tokenizer.encode(ids + tokenizer.eos_token) if isinstance(ids, str) else ids)[: request.max_tokens]
            full = plain_log_probs(self.policy.model, [*request.prompt, *ids], request.sampling.temperature)
            log_probs = full[len(request.prompt) - 1 :][range(len(ids)), ids].tolist()
            finished.append(
                (request, Generation(ids, log_probs, [self.version] * len(ids), self.stop_reason(request, ids)))
            )
        self.waiting = []
        self.answered += finished
        return finished
