"""Calls that overlap, and what engines use of a layer beyond a block's own interface."""

import gc
import threading
import weakref

import pytest
import torch
from blocks import E, H, Weights, error

from moekit import _contexts
from moekit._abi import lib


def capture(block, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [block(x) for _ in range(8)]
    return graph, outputs


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 64])
def test_graphs_of_one_stream_replay_at_the_same_time(tokens):
    w = Weights("cuda")
    block, inputs = w.block(), [w.random(tokens, H) for _ in range(2)]
    graphs = [capture(block, x) for x in inputs]
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for _ in range(300):
        for stream, (graph, _) in zip(streams, graphs):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for x, (_, outputs) in zip(inputs, graphs):
        assert all(torch.equal(output, block(x)) for output in outputs)


@pytest.mark.gpu
def test_a_graph_gives_its_context_back():
    w = Weights("cuda")
    block, x, seen = w.block(), w.random(4, H), []
    for _ in range(40):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            block(x)
            stream = torch.cuda.current_stream().cuda_stream
            seen.append(_contexts.handle_of_capture(block._layer.facts, stream))
        graph.replay()
        torch.cuda.synchronize()
        del graph
    assert all(seen) and len(set(seen)) < 10


def test_a_finished_thread_leaves_no_workspace():
    w = Weights()
    block, workspaces = w.block(), []

    def work():
        block(w.random(16, H))
        workspaces.append(weakref.ref(_contexts.context_of(None, -1, 0).workspace))
        assert workspaces[0]().numel()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    gc.collect()
    assert workspaces[0]() is None


@pytest.mark.parametrize("tokens", [6, 70])
@pytest.mark.parametrize("scoring", ["softmax", "sparsemixer"])
def test_padding_leaves_other_rows_alone(device, tokens, scoring):
    w = Weights(device)
    layer, x = w.block(scoring=scoring)._layer, w.random(tokens, H)
    expected = layer.forward(x, None, None, None)
    padding = torch.arange(tokens, device=device) % 3 == 1
    output = layer.forward(x.masked_fill(padding[:, None], torch.nan), None, None, None, padding)
    assert error(output[~padding], expected[~padding]) < 0.004
    assert device == "cpu" or not output[padding].any()


def test_a_borrowed_router_is_read_at_every_call(device):
    w = Weights(device)
    block, x = w.block(), w.random(5, H)
    block._layer.borrow_router(weight=w.router)
    w.router.copy_(w.random(E, H, scale=H**-0.5))
    assert error(block(x), w.output(x)) < 0.01
    with pytest.raises(ValueError, match="weight is not aligned"):
        block._layer.borrow_router(weight=w.random(E * H + 1)[1:])
    with pytest.raises(ValueError, match="bias is given"):
        block._layer.borrow_router(weight=w.router, bias=w.random(E).float())
    assert error(block(x), w.output(x)) < 0.01


@pytest.mark.parametrize("quantization", [None, "fp8_block", "int4"])
def test_packed_experts_can_change_places(device, quantization):
    w = Weights(device)
    layer, x = w.block(quantization=quantization)._layer, w.random(20, H)
    weights, ids = w.routing(x)
    expected = layer.forward(x, None, ids, weights)
    size = lib.moe_layer_expert_bytes(layer.handle, 0)
    experts = layer.packed[: E * size].view(E, size)
    experts.copy_(experts.roll(1, 0))
    assert torch.equal(layer.forward(x, None, (ids + 1) % E, weights), expected)
    assert lib.moe_layer_expert_bytes(layer.handle, -1) == 0
