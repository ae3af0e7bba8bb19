"""Layers with a state: short convolutions, the gated delta rule and Mamba 2.

Such a layer mixes tokens in a few functions that all the architectures in ``transformers`` share. In a view, those
describe their work as a ``Convolution`` or a ``Scan``, and hand it to the callable that was passed to ``forward`` as
``rlkit_recurrence``. The rest of the layer acts on single tokens, and stays as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.models.forward.cache_shape import ConvolutionShape, Name, ScanShape
from rlkit.models.forward.stock import with_functions

State = dict[Name, Tensor]
"""What a sequence leaves in the layers, in fp32: a convolution's last inputs, and a scan's matrices."""


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself.

    Attributes:
        x: ``[tokens, channels]``.
        weight: ``[channels, width]``, the earliest token first.
        bias: ``[channels]``.
        silu: Whether SiLU follows.
        stock: The ``causal_conv1d_fn`` of ``transformers``, which takes a GPU kernel if one is installed.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool
    stock: Callable[..., Tensor]

    @property
    def shape(self) -> ConvolutionShape:
        return ConvolutionShape(self.weight.shape[1], self.weight.shape[0])

    def take(self, tokens: Tensor) -> Convolution:
        return self._replace(x=self.x.index_select(0, tokens))


class Scan(NamedTuple):
    """For each head and token, ``S = exp(g) S``, then ``S += k' u``, and the output is ``q S``.

    In Mamba 2, ``u = beta v``. In the delta rule, ``u = beta (v - k S)``, with ``k`` scaled to length 1 and ``q``
    to length ``K ** -0.5``.

    Attributes:
        q: ``[tokens, groups, K]``. A group is a run of heads.
        k: The same.
        v: ``[tokens, heads, V]``.
        g: ``[tokens, heads, 1]``, or ``[tokens, heads, K]`` where each row of ``S`` has its own decay.
        beta: ``[tokens, heads]``.
        delta: Whether it is the delta rule.
        stock: The scan of ``transformers``, which takes a GPU kernel if one is installed. From the five tensors with
            a batch dimension and ``S`` (``[batch, heads, K, V]``, or ``None``), it gives the output and the last ``S``.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    delta: bool
    stock: Callable[..., tuple[Tensor, Tensor]]

    @property
    def shape(self) -> ScanShape:
        return ScanShape._make((*self.k.shape[1:], *self.v.shape[1:], self.g.shape[2]))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v, self.g, self.beta

    def take(self, tokens: Tensor) -> Scan:
        q, k, v, g, beta = (x.index_select(0, tokens) for x in self.tensors)
        return self._replace(q=q, k=k, v=v, g=g, beta=beta)


Recurrence = Callable[[Name, Convolution | Scan], Tensor]
"""Returns a tensor like the convolution's ``x`` or the scan's ``v``."""


def with_recurrence(module: Any) -> Callable[..., Any] | None:
    """The ``forward`` of a module that calls the shared functions, with those below in their place."""
    if "forward" in vars(module):
        return None
    kind = type(module)
    layer: dict[str, Any] = {"rlkit_layer": getattr(module, "layer_idx", None)}
    if kind.__name__.endswith("NGramEmbedding"):
        return functools.partial(_embed_ngrams, module, **layer)
    if function := _with_recurrence(getattr(kind, "_short_conv", None)):  # Qwen4's, over those embeddings.
        module._short_conv = functools.partial(function, module, state_idx=1, **layer)
        return module.forward
    function = _with_recurrence(kind.forward)
    return function and functools.partial(function, module, **layer)


@functools.cache
def _with_recurrence(forward: Any) -> Any:
    def bound(function: Any, stock: str) -> Callable[[dict[str, Any]], Any]:
        return lambda names: functools.partial(function, names[stock])

    # The two that end in "forward" wrap the kernels in later versions of transformers.
    return with_functions(
        forward,
        causal_conv1d_fn=bound(_convolve, "causal_conv1d_fn"),
        causal_conv1d_forward=bound(_convolve_module, "causal_conv1d_fn"),
        torch_chunk_gated_delta_rule=bound(_delta_rule, "torch_chunk_gated_delta_rule"),
        chunk_kimi_delta_attention=bound(_delta_rule, "chunk_kimi_delta_attention"),
        mamba2_chunk_scan=bound(_mamba, "mamba2_chunk_scan"),
        mamba2_scan_forward=bound(_mamba_module, "mamba2_chunk_scan"),
    )


def _hand_over(part: str, work: Convolution | Scan, options: dict[str, Any]) -> Tensor:
    if "rlkit_recurrence" not in options:
        raise NotImplementedError("its layers with a state do not pass on their arguments")
    with torch.autocast(work[0].device.type, enabled=False):
        return options["rlkit_recurrence"]((options["rlkit_layer"], part), work)[None]


def _convolve(
    stock: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **options: Any
) -> Tensor:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError("its convolutions have a form of their own")
    if gap := options.get("dilation", 1) - 1:  # As a wider one, with zeros between its taps.
        weight = F.pad(weight[..., None], (gap, 0)).flatten(1)[:, gap:]
    work = Convolution(x.squeeze(0).T, weight, bias, activation is not None, stock)
    return _hand_over(f"convolution {options.get('state_idx', 0)}", work, options).mT


def _convolve_module(stock: Any, conv1d: Any, x: Tensor, cache: None, layer: int, **options: Any) -> Tensor:
    return _convolve(stock, x, conv1d.weight.squeeze(1), conv1d.bias, **options)


def _embed_ngrams(module: Any, ids: Tensor, cache: None, **options: Any) -> Tensor:
    """Each token's n-gram goes through as a row of its own. A convolution that only delays finds its earlier ids."""
    size, before_start = module.ngram_size, module.eos_token_id
    x = (ids - before_start).float()[:, None].expand(-1, size, -1)
    delayed = _convolve(None, x, torch.eye(size, device=ids.device), state_idx=2, **options)
    return type(module).forward(module, delayed[0].T.long() + before_start, None)[None, :, -1]


def _delta_rule(
    stock: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel"):
        raise NotImplementedError("its delta rule has a form of its own")
    each_row = g.ndim == 4

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        settings = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return stock(q, k, v, g=g if each_row else g[..., 0], beta=beta, **settings)

    q, k, v, g, beta = (x.squeeze(0) for x in (q, k, v, g if each_row else g[..., None], beta))
    return _hand_over("scan", Scan(q, k, v, g.float(), beta, True, run), options), None


def _mamba(stock: Any, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any) -> Tensor:
    def run(q: Tensor, k: Tensor, v: Tensor, _: Tensor, dt: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        state = None if state is None else state.mT.contiguous()
        out, state = stock(v, dt, a, k, q, options["chunk_size"], initial_states=state, return_final_states=True)
        return out, state.mT

    dt = F.softplus(dt.float() + options["dt_bias"]).clamp(*options["dt_limit"])
    q, k, v, g, beta = (t.squeeze(0) for t in (c, b, x, (dt * a)[..., None], dt))
    return torch.addcmul(_hand_over("scan", Scan(q, k, v, g, beta, False, run), options), x, options["D"][:, None])


def _mamba_module(stock: Any, own: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, _: None, **options: Any) -> Tensor:
    x, b, c = (
        x.unflatten(2, (own.num_heads, -1)),
        b.unflatten(2, (own.n_groups, -1)),
        c.unflatten(2, (own.n_groups, -1)),
    )
    settings = {"chunk_size": own.chunk_size, "D": own.D, "dt_bias": own.dt_bias, "dt_limit": own.time_step_limit}
    return _mamba(stock, x, dt, -own.A_log.float().exp(), b, c, **settings, **options).flatten(2)
