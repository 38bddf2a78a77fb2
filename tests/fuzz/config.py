"""A config file is refused, or gives settings. Nothing is started."""

from nnburst_server.daemon.configuration.config_file import parse_config

VALUES = [
    *("0", "-1", "1e999", "nan", "1.5", "true", "[]", "{}", "[[]]", "[1]", "[{}]", "{ a = {} }"),
    *("9" * 400, "0x" + "f" * 5000, "[" * 300 + "]" * 300, "1979-05-27", "07:32:00", '["a"]'),
    *(
        '""',
        '"\\u0000"',
        '"~nobody-at-all/x"',
        '"[::1]:1"',
        '"a:99999"',
        '"²:²"',
        '"/proc/self/fd/0"',
    ),
    *('"9T"', '"1e9"', '"-r a.txt"', "memory", "python", "requirements", "batched"),
    *("models", "path", "factory", "threads", "transport", "experimental_delegates", "a.b.c"),
]
TEXT = """address = "unix:run/d.sock"
log-level = "DEBUG"
metrics = "127.0.0.1:0"
token_file = "~/token"
hang_timeout = 1e3
idle_unload = inf
feature_level = 8
insecure = false
memory = "4G"
gpu-memory = 8_000_000_000
state = { "out" = "in" }

[models."größe"]
path = "a b.onnx"
max_batch = 0x10
pad = { ids = 0 }
options.optimized_model_filepath = "out.onnx"
options.register_custom_ops_library = ["lib.so"]
options.provider_options = { cache_dir = "c" }
options.further_providers = [["a", { b = 1 }]]

[models.words]
factory = "collections:Counter"
args = ["text", 1979-05-27, [1.5]]
kwargs = { a = 1 }
batched = ["update"]
replicas = 2

[models.module]
factory = "a.b:c"
device = "cuda:1"
batched = { forward = ["ids", "mask"] }
pad = { ids = 0, mask = 0.0 }
cuda_graphs = true
stateful = false
concurrency = 4
max_memory = "1.5 GiB"
python = "~/venv"
requirements = ["transformers<5"]
call_timeout = 0.5
"""


def seeds():
    return [TEXT.encode(), TEXT.encode("utf-16"), *map(str.encode, TEXT.split("\n\n"))]


def run(data):
    parse_config(data, "/nowhere")
