"""What rlkit uses of SGLang 1.0.1's HTTP API, as its source describes it, on plain ``transformers``."""

import copy
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper


class StandIn(ThreadingHTTPServer):
    """Routes are methods, with fields that SGLang knows. ``faults`` holds stand-ins for the next calls of a route."""

    request_queue_size = 1024

    def __init__(self, folder, lora=False, incremental=True):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.lora, self.incremental = AutoModelForCausalLM.from_pretrained(folder), lora, incremental
        self.adapters, self.cache, self.faults, self.log = {}, {}, {}, []
        self.version, self.streams, self.computing, self.unpaused = (
            "default",
            set(),
            threading.Lock(),
            threading.Event(),
        )
        self.unpaused.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def server_info(self):
        return {"dtype": "float32", "enable_lora": self.lora, "max_lora_rank": 16, "max_req_input_len": 2042}

    def model_info(self):
        return {"weight_version": self.version}

    def update_weight_version(self, new_version):
        self.version = new_version

    def pause_generation(self, mode):
        self.unpaused.clear()
        self.streams.clear()

    def continue_generation(self):
        self.unpaused.set()

    def update_weights_from_disk(self, model_path, load_format=None):
        """The cache is kept, as with ``flush_cache`` off, so that only the salt protects the client."""
        for path in Path(model_path).glob("*.safetensors"):
            assert not self.model.load_state_dict(load_file(path), strict=False).unexpected_keys

    def load_lora_adapter(self, lora_name, lora_path):
        from peft import PeftModel

        assert self.lora
        self.adapters[lora_name] = PeftModel.from_pretrained(copy.deepcopy(self.model), lora_path)

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def generate(self, input_ids, sampling_params, lora_path, cache_salt, return_logprob, return_sampling_mask, stream):
        assert return_logprob and stream and (sampling_params["top_k"] > 0 or not return_sampling_mask)
        self.unpaused.wait()
        self.streams.add(name := object())
        model, entries, cut = self.adapters[lora_path] if lora_path else self.model, [], []
        for token, log_prob, after_cut in self._draw(model, input_ids, cache_salt, **sampling_params):
            if name not in self.streams:
                return
            entries.append([log_prob, token, None])
            cut.append(after_cut)
            start = -1 if self.incremental else 0
            meta = {"completion_tokens": len(entries), "output_token_logprobs": entries[start:]}
            if return_sampling_mask:
                meta["output_token_sampling_logprobs"] = cut[start:]
            yield {"output_ids": [entry[1] for entry in entries[start:]], "meta_info": meta}

    def _draw(self, model, ids, salt, max_new_tokens, sampling_seed, temperature, top_p, top_k, **rest):
        stops = [] if rest.pop("ignore_eos") else [model.config.eos_token_id, *rest["stop_token_ids"]]
        assert rest.keys() <= {"stop_token_ids", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
        assert top_k == -1 or top_k >= 1
        temperature, top_k = (temperature, top_k) if temperature else (1, 1)
        generator, key, token = torch.Generator().manual_seed(sampling_seed), (salt, *ids[:-1]), ids[-1]
        with self.computing, torch.no_grad():
            if key not in self.cache:
                self.cache[key] = model(input_ids=torch.tensor([ids[:-1]])).past_key_values if ids[:-1] else None
            past = copy.deepcopy(self.cache[key])
        for _ in range(max_new_tokens):
            with self.computing, torch.no_grad():
                output = model(input_ids=torch.tensor([[token]]), past_key_values=past)
            past, full = output.past_key_values, (output.logits[:, -1] / temperature).log_softmax(1)
            kept = TopKLogitsWarper(top_k)(None, full) if top_k > 0 else full
            kept = (TopPLogitsWarper(top_p)(None, kept) if top_p < 1 else kept).log_softmax(1)[0]
            token = int(kept.exp().nan_to_num(1).multinomial(1, generator=generator))
            yield token, *(None if x.isnan() else float(x) for x in (full[0, token], kept[token]))
            if token in stops:
                return
            time.sleep(0.001)  # Lets other streams at the lock.


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, route = self.server, self.path[1:].partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.log.append((route, body))
        answer = server.faults[route].pop() if server.faults.get(route) else getattr(server, route, 404)
        result = answer if isinstance(answer, int) else answer(**body)
        if isinstance(result, int):
            return self.send_error(result)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if route == "generate" else "application/json")
        self.end_headers()
        try:
            if route != "generate":
                self.wfile.write(json.dumps(result or {"success": True}).encode())
                return
            for event in result:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        except ConnectionError:
            server.log.append(("disconnected", {}))

    do_GET = do_POST

    def log_message(self, *_):
        pass
