"""An MLP, MobileNetV2 and ResNet-18, with random weights and batch norms still to be folded."""

import numpy as np

from .onnx_models import build, node, value


class _Builder:
    def __init__(self):
        self.nodes, self.random = [], np.random.default_rng(0)
        self.constants = {"zero": np.float32(0), "six": np.float32(6)}
        self.channels = {"x": 3}

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array.astype(np.float32)
        return name

    def add(self, operator, x, *others, **attributes):
        self.nodes.append(node(operator, [x, *others], [y := f"t{len(self.nodes)}"], **attributes))
        self.channels[y] = self.channels[x]
        return y

    def conv(self, x, filters, size, stride=1, groups=1):
        depth = self.channels[x] // groups
        weights = self.random.normal(0, (depth * size**2) ** -0.5, (filters, depth, size, size))
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}
        y = self.add("Conv", x, self.constant(weights), **window)
        self.channels[y] = filters
        ranges = (0.9, 1.4), (-0.1, 0.1), (-0.1, 0.1), (0.8, 1.2)
        terms = [self.constant(self.random.uniform(*limits, filters)) for limits in ranges]
        return self.add("BatchNormalization", y, *terms)

    def relu6(self, x):
        return self.add("Clip", x, "zero", "six")

    def classify(self, x, shape):
        weights = self.random.normal(0, self.channels[x] ** -0.5, (1000, self.channels[x]))
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        terms = self.constant(weights), self.constant(self.random.normal(size=1000))
        self.nodes.append(node("Gemm", [x, *terms], ["y"], transB=1))
        inputs, outputs = [value("x", shape)], [value("y", [shape[0], 1000])]
        return build(self.nodes, inputs, outputs, **self.constants)


def mlp(width=256, layers=3):
    net, x = _Builder(), "x"
    net.constants.clear()
    for _ in range(layers):
        weights = net.constant(net.random.normal(0, width**-0.5, (width, width)))
        x = net.add(
            "Relu", net.add("Gemm", x, weights, net.constant(net.random.normal(size=width)))
        )
    return build(net.nodes, [value("x", ["n", width])], [value(x, ["n", width])], **net.constants)


def mobilenet_v2(shape=(1, 3, 224, 224)):
    net = _Builder()
    x = net.relu6(net.conv("x", 32, 3, 2))
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for filters, blocks, stride in stages:
        for block in range(blocks):
            y = x if filters == 16 else net.relu6(net.conv(x, 6 * net.channels[x], 1))
            wide = net.channels[y]
            y = net.conv(net.relu6(net.conv(y, wide, 3, 1 if block else stride, wide)), filters, 1)
            x = net.add("Add", x, y) if block else y
    return net.classify(net.relu6(net.conv(x, 1280, 1)), shape)


def resnet_18(shape=(1, 3, 224, 224)):
    net = _Builder()
    x = net.add("Relu", net.conv("x", 64, 7, 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for filters in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = filters // net.channels[x]
        y = net.conv(net.add("Relu", net.conv(x, filters, 3, stride)), filters, 3)
        x = net.add("Relu", net.add("Add", y, x if stride == 1 else net.conv(x, filters, 1, 2)))
    return net.classify(x, shape)
