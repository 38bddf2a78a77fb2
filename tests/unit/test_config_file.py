import argparse
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnburst
from nnburst_server.daemon.configuration import config_file
from nnburst_server.daemon.configuration.config_file import parse_config, read_config
from nnburst_shared.contract import serve_options

TEXT = """# Für alle
address = "unix:run/d.sock"
log-level = "DEBUG"
token_file = "/etc/token"

[models."größe"]
path = "a b.onnx"
pad = { ids = 0 }
options = { optimized_model_filepath = "out.onnx" }
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    config = parse_config(TEXT.replace("\n", newline).encode(encoding), "/srv")
    assert config.flags == {
        "address": "unix:/srv/run/d.sock",
        "log_level": "debug",
        "token_file": "/etc/token",
    }
    assert config.models["größe"].keywords == {
        "path": "/srv/a b.onnx",
        "pad": {"ids": 0},
        "options": {"optimized_model_filepath": "/srv/out.onnx"},
    }


def test_another_encoding_is_named():
    with pytest.raises(nnburst.InvalidArgumentError, match="line 1 is not UTF-8"):
        parse_config(TEXT.encode("cp1252"), "/")


def test_every_flag_has_a_key():
    serve_options.add_to(parser := argparse.ArgumentParser())
    assert vars(parser.parse_args([])).keys() - config_file._FLAGS.keys() == {"config", "on_demand"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hang_timout = 3", "hang_timout is an unknown key (did you mean 'hang_timeout'?)"),
        ("[model.a]", "model is an unknown key (did you mean 'models'?)"),
        ('path = "a"', "path is an unknown key here; it belongs in a table [models.NAME]"),
        ('threads = "2"', 'threads must be a whole number, not "2"; leave out the quotes'),
        ("threads = true", "threads must be a whole number, not true"),
        ("threads = 0", "threads: expected 1 to"),
        ("idle_unload = nan", "idle_unload: expected a positive number"),
        ("http = 8000", 'http must be a string such as "127.0.0.1:8000", not 8000'),
        ('address = "localhost:80"', "for TCP, use listen or http"),
        ("max_batch = 1\nmax-batch = 2", "given twice"),
        ('models = ["a.onnx"]', "models must be a table [models.NAME] for each model"),
        ('[models]\na = "a.onnx"', "models.a must be a table"),
        ("[models.a]", "models.a needs either a path or a factory"),
        ('[models.a]\npath = "a"\nfactory = "m:f"', "models.a needs either a path or a factory"),
        ('[models.a]\npth = "a"', "models.a.pth is an unknown key (did you mean 'path'?)"),
        ('[models.a]\npath = "a"\nreplicas = 2', "it is for a model with a factory"),
        ('[models.a]\npath = "a"\nhttp = "h:1"', "it belongs above the first table"),
        ('[models.a.v1]\npath = "a"', "put quotes around a name that has a dot"),
        ('[models.a]\npath = "a"\nstate = { p.0 = "q" }', "put quotes around a name"),
        ('[models.a]\npath = "a"\noptions = { a = 2020-01-01 }', "models.a.options: "),
        ('[models."a/b"]\npath = "a"', "has a slash"),
        ('[models.a]\npath = "C:\\models"', "line 2"),
        ("a = " + "[" * 5000, "not TOML"),
    ],
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(nnburst.InvalidArgumentError, match=re.escape(message)):
        parse_config(text.encode(), "/")


def test_an_endless_file_is_refused():
    with pytest.raises(nnburst.ResourceExhaustedError, match="past the limit"):
        read_config("/dev/zero")


VALUES = "1", "-1", "1e400", "true", '""', '"a:b"', "[]", "[[1]]", "{}", "{ a = [] }", "12:00:00"
KEYS = sorted({*config_file._FLAGS, *config_file._OF_A_FILE, *config_file._OF_AN_OBJECT})


@given(
    st.sampled_from(["", '[models.a]\npath = "a"', '[models.a]\nfactory = "a:b"']),
    st.sampled_from(KEYS),
    st.sampled_from(VALUES),
)
def test_any_value_is_taken_or_refused_by_its_key(head, key, value):
    try:
        parse_config(f"{head}\n{key} = {value}".encode(), "/")
    except nnburst.InvalidArgumentError as error:
        problem = str(error)
    else:
        problem = key
    assert key in problem or "not TOML" in problem
