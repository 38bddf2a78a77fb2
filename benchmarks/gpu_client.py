"""FOLDER WAY [HOW]: sends ResNet-18 single images until each time on stdin, and prints the count.

WAY is "eager" or "graph" for a private copy, or a driver's address. If HOW is 2, it keeps two
calls in flight, and counts pairs. If it is "module" or "graphs", it shares the module itself.
"""

import sys

import numpy as np

from .rounds import serve_rounds

folder, way, *how = sys.argv[1:]
image, expected = np.load(f"{folder}/image.npy"), np.load(f"{folder}/expected.npy")
if way in ("eager", "graph"):
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    network = torch.load(f"{folder}/resnet18.pt", weights_only=False).cuda()
    host = torch.from_numpy(image)

    def run():
        return network(host.cuda()).cpu().numpy()

    if way == "graph":
        run()
        graph, static = torch.cuda.CUDAGraph(), host.cuda()
        with torch.cuda.graph(graph):
            result = network(static)

        def run():
            static.copy_(host)
            graph.replay()
            return result.cpu().numpy()
elif how in (["module"], ["graphs"]):
    import nnburst

    settings = {"batched": ["forward"], "max_batch": 16, "cuda_graphs": how == ["graphs"]}
    factory, keywords = "benchmarks.gpu_models:saved", {"name": how[0], "device": "cuda"}
    module = nnburst.share(
        factory, args=[f"{folder}/resnet18.pt"], address=way, **settings | keywords
    )

    def run():
        return module(image)
else:
    import nnburst

    model = nnburst.load(f"{folder}/resnet18.pt2", address=way, device="cuda", max_batch=16)

    def run():
        return model.run(image)["output"]

    if how:
        calls = [model.bind(image.shape) for _ in range(2)]
        for call in calls:
            call.inputs["x"] = image
            call.start()

        def run():
            for call in calls:
                call.wait()
                answer = call.outputs["output"].copy()
                call.inputs["x"] = image
                call.start()
            return answer


# PyTorch's convolutions use TF32 by default.
serve_rounds(run, lambda y: np.allclose(y, expected, atol=0.01 * np.abs(expected).max()))
