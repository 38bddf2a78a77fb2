"""Sets up transformers' `ContinuousBatchingManager` for a long life on a shared machine."""

import math
import sys
import threading
from collections import Counter
from typing import Any

import psutil
import torch
from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, FIFOScheduler

from .linear import use_onednn_on_amd

_PAGE_TOKENS = 32
_SPARE_PAGES = 3  # The engine asks for pages before it needs them.


def new_manager(model: Any, cache_tokens: int, uses_graphs: bool) -> Any:
    pages = math.ceil(cache_tokens / _PAGE_TOKENS) + _SPARE_PAGES
    config = ContinuousBatchingConfig(
        num_blocks=pages,
        max_batch_tokens=256,  # A long prompt takes several steps, so streams keep flowing.
        max_requests_per_batch=64,
        allow_block_sharing=False,
        scheduler_type="nnburst",
        use_cuda_graph=uses_graphs,
        use_async_batching=uses_graphs,
        q_padding_interval_size=16,
        kv_padding_interval_size=1024,
    )
    # Left alone, the engine would download a kernel for flash attention.
    attention = model.config._attn_implementation
    if hasattr(config, "auto_switch_to_flash"):
        config.auto_switch_to_flash = False
    elif not attention.startswith("paged|"):
        model.set_attn_implementation(f"paged|{attention}")
    if hasattr(config, "page_size"):
        config.page_size = _PAGE_TOKENS
    else:  # In transformers 5.17, each group of like layers takes its pages from one stock.
        layers = Counter(getattr(model.config.get_text_config(), "layer_types", None) or [""])
        config.block_size = _PAGE_TOKENS
        config.num_blocks *= layers.total() // math.gcd(*layers.values())
    if "flash" in attention:
        config.max_blocks_per_request = 0  # Its path for decoding needs pages of 256 tokens.
    use_onednn_on_amd(model)
    ends = model.generation_config.eos_token_id
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1 if ends is None else ends)
    manager = model.init_continuous_batching(greedy, config)
    manager.logit_processor = sampler = _Sampler()
    manager.warmup()
    if uses_graphs:
        _limit_graph_sizes(manager.batch_processor.model_runner)
        for pair in manager.batch_processor.inputs_and_outputs.io_pairs:
            _keep_greedy_graphs_apart(pair.device_io.graphs, sampler)
    return manager


def _limit_graph_sizes(runner: Any) -> None:
    """Each size of batch is captured when it first occurs, which stalls all for about 0.1 s."""
    pad = runner.maybe_pad_inputs

    def pad_further(*sizes: Any) -> tuple[int, int]:
        new, cached = pad(*sizes)
        step = 1 << max(0, cached.bit_length() - 2)  # Gives 1,024, 2,048, 3,072, 4,096, 6,144...
        most_cached = pad(sizes[0], sys.maxsize, *sizes[2:])[1]
        return 1 << (new - 1).bit_length(), min(math.ceil(cached / step) * step, most_cached)

    runner.maybe_pad_inputs = pad_further


def _keep_greedy_graphs_apart(graphs: Any, sampler: "_Sampler") -> None:
    """A graph that can sample sorts every row's scores, which slows a small model by a fifth."""
    find, keep = graphs.get_graph, graphs.set_graph
    graphs.get_graph = lambda key: find((*key, sampler.is_needed))
    graphs.set_graph = lambda key, graph: keep((*key, sampler.is_needed), graph)


def default_cache_tokens(model: Any) -> int:
    """The engine's own default takes most of the machine's memory."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * width * model.dtype.itemsize
    if model.device.type == "cuda":
        most, free = 32768, torch.cuda.mem_get_info(model.device)[0]
    else:
        most, free = 8192, psutil.virtual_memory().available
    return int(min(most, free // 4 // token_bytes))


class _Sampler(ContinuousBatchingLogitsProcessorList):  # type: ignore[misc]
    """Lets greedy and sampled requests share a batch, in which the engine takes each row's maximum.

    A request without settings has top_k=1, which here means greedy. The engine's own sampling would
    sort the scores of such rows too, and break their ties at random.
    """

    def __init__(self) -> None:
        warpers = [TemperatureLogitsWarper(1.0), TopKLogitsWarper(1), TopPLogitsWarper(1.0)]
        super().__init__(warpers, per_request_processors=True)
        self.is_needed = False

    def prepare_tensor_args(self, requests_in_batch: list[Any], arg_storage: Any) -> Any:
        settings = (request.state.logit_processor_kwargs for request in requests_in_batch)
        self.is_needed = any(each.get("top_k", 1) != 1 for each in settings)
        return super().prepare_tensor_args(requests_in_batch, arg_storage)

    def __call__(self, ids: Any, scores: Any, settings: Any) -> Any:
        if not self.is_needed:
            return scores
        rows = settings[1] != 1  # The second setting is top_k.
        if scores.is_cuda:  # A CUDA graph cannot choose its rows.
            return torch.where(rows[:, None], self._draw(ids, scores, settings), scores)
        scores[rows] = self._draw(ids[rows], scores[rows], settings[:, rows].contiguous())
        return scores

    def _draw(self, ids: Any, scores: Any, settings: Any) -> Any:
        """With Gumbel noise added, the maximum is a sample."""
        scores = super().__call__(ids, scores, settings)
        return scores - torch.empty_like(scores).exponential_().clamp_(min=1e-30).log_()


class _Scheduler(FIFOScheduler):  # type: ignore[misc]
    """The engine's scheduler with two repairs, in the method that its thread calls at each step."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.has_work = threading.Event()

    def clear_cancelled_requests(self) -> Any:
        if cancelled := super().clear_cancelled_requests():
            # Once the cache has been full, it admits nobody until a request *finishes*.
            self.block_new_requests = False
        if not self.has_pending_requests():
            self.has_work.wait()  # An idle engine would wake ten times a second.
        return cancelled


SCHEDULER_MAPPING["nnburst"] = _Scheduler
