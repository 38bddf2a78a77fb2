"""Batches of nested rows, of tables and with padding, and why a call runs alone."""

import dataclasses
import warnings
from collections import OrderedDict, UserDict, namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nnburst
from tests.support.drivers import ROOT, cli, client, finish
from tests.support.gates import busy, queued
from tests.support.needs import need_module
from tests.support.objects import Tool
from tests.support.results import assert_same
from tests.support.waiting import eventually

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    values: object
    extra: object = None


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


class Applier(Tool):
    """Its label is the function that it applies."""

    def run(self, x, mask=None, scale=1, **more):
        self.batches.append(1)
        given = {"mask": mask} if mask is not None else {}
        return self.label(x, **given, **more)


@pytest.fixture
def check(share, gate, driver, name):
    """Makes the calls, twice, and returns the status. Each must get its own copy's answer."""

    def check(function, calls, rows=("x", "mask"), **keywords):
        model = share(Applier, args=[function], name=name, batched={"run": rows}, **keywords)
        calls = [
            call if isinstance(call, partial) else partial(Applier.run, x=call) for call in calls
        ]
        own = Applier(function)
        for _ in range(2):
            found = queued(model, gate, [partial(model.run, *c.args, **c.keywords) for c in calls])
            for ours, call in zip(found, calls, strict=True):
                assert_same(ours, own.run(*call.args, **call.keywords))
        return driver.model(name)

    return check


def call(*args, **kwargs):
    return partial(Applier.run, *args, **kwargs)


def rows(count, first=0, width=3):
    return np.arange(first, first + count * width, dtype=np.float32).reshape(count, width)


NESTS = {
    "tuple": lambda x: (x, x[:, 0].copy(), None),
    "dict": lambda x: {"a": x, 1: {"b": (x + 1, x.tolist())}},
    "named tuple": lambda x: Pair(x, [str(row) for row in x]),
    "dataclass": lambda x: Record(Pair(x, x), x > 2),
    "ordered": lambda x: OrderedDict(z=x, a=x.astype(int).astype(str).astype("U4")),
    "user dict": lambda x: UserDict(a=x.astype(object)),
    "frozen": lambda x: Frozen(a=x),
    "namespace": lambda x: SimpleNamespace(a=np.asfortranarray(x), b=x[:, ::2]),
    "large": lambda x: (np.tile(x, 60_000), np.tile(x, 1000)),
}


@pytest.mark.parametrize("nest", NESTS)
def test_nested_rows_go_in_and_come_out(check, nest):
    calls = [NESTS[nest](rows(count, 10 * at)) for at, count in enumerate((1, 2, 1, 3))]
    status = check(lambda x: x, calls)
    assert (max(status["batch_sizes"]), status["unbatched_reason"]) == (4, "")


def test_rows_may_be_passed_by_position_or_by_keyword(check):
    x, mask = rows(2), rows(2) > 1
    calls = [call(x, mask, 2), call(x + 1, mask=~mask, scale=2), call(scale=2, mask=mask, x=x + 2)]
    assert max(check(lambda x, mask: (x * mask, x.sum(1)), calls)["batch_sizes"]) == 3


@pytest.mark.slow
def test_tensors_of_every_type_and_a_modules_own_call(share, gate, driver):
    torch = need_module("torch")

    class Policy(torch.nn.Module):
        hold = Tool.hold

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.body = torch.nn.Linear(3, 4)

        def forward(self, obs, mask):
            logits = self.body(obs["x"] + obs["half"]).masked_fill(mask, -1)
            return logits, logits.max(1), obs["half"] * 2

    def inputs(count):
        x = torch.randn(3, count).T
        return {"x": x, "half": x.bfloat16()}, torch.rand(count, 4) > 0.5

    policy, own = share(Policy, name="policy", batched={"forward": ["obs", "mask"]}), Policy()
    given = [inputs(count) for count in (1, 2, 1, 300)]
    for method in policy, policy.forward:
        calls = [partial(method, obs, mask=mask) for obs, mask in given]
        for found, arguments in zip(queued(policy, gate, calls), given, strict=True):
            with torch.no_grad():
                assert_same(found, own(*arguments))
            found[0].resize_(1000)
    assert driver.model("policy")["batch_sizes"][2] == 2


TABLES = {
    "same": lambda frame: frame,
    "new": lambda frame: type(frame)({"twice": frame["a"].to_numpy() * 2}),
    "column": lambda frame: (frame["a"] + 1, frame[["a"]].to_numpy()),
    "joined": lambda frame: frame.join(frame["b"].str.upper().rename("c")),
    "indexed": lambda frame: frame.set_index("a"),
}


@pytest.mark.slow
@pytest.mark.parametrize("function", TABLES)
@pytest.mark.parametrize("index", ["numbered", "labelled", "repeated"])
def test_tables_keep_their_index(check, function, index):
    pandas = need_module("pandas")
    whole = pandas.DataFrame({"a": range(8), "b": list("abcdefgh")})
    parts = [whole.iloc[a:b] for a, b in ((1, 2), (2, 4), (5, 8))]
    if index != "labelled":
        labels = list("xyz") if index == "repeated" else range(3)
        parts = [part.set_axis(labels[: len(part)]) for part in parts]
    status = check(TABLES[function], parts)
    assert max(status["batch_sizes"]) == (1 if index == "repeated" else 3)
    assert ("labels" in status["unbatched_reason"]) == (index == "repeated")


def tokens(length, count=1):
    ids = np.arange(1, 1 + count * length).reshape(count, length)
    return {"ids": ids, "mask": np.ones_like(ids, bool)}


def encode(x):
    each = x["ids"][:, :, None] * np.ones(3)
    pairs = x["ids"][:, :, None] + x["ids"][:, None]
    return each, (each * x["mask"][:, :, None]).sum(1), pairs


def test_padding_is_cut_off_again(check, share, gate, driver, name):
    keywords = {"pad": {"ids": 7, "mask": 0}}
    # The first length is also that of an extent which does not follow it.
    given = [tokens(3), tokens(5), tokens(8, 2), tokens(4), tokens(2), tokens(40)]
    assert max(check(encode, given, **keywords)["batch_sizes"]) == 5
    model = share(Applier, args=[encode], name=name, batched={"run": ["x", "mask"]}, **keywords)
    runs = []
    for _ in range(9):
        model.batches = []
        found = queued(model, gate, [partial(model.run, x) for x in given[:3]])
        assert_same(found, list(map(encode, given[:3])))
        runs.append(len(model.batches))
    assert (runs[0], runs[-1]) == (4, 1)  # Only the first batches are tried.


PADDED = {
    "another answer with padding": lambda x: x["ids"].mean(1),
    "another answer with padding ": lambda x: x["ids"].tolist(),
    "another answer with padding  ": lambda x: x["ids"][:, -1],
    "shape varies": lambda x: x["ids"][:, ::2],
    "shape varies ": lambda x: x["ids"][:, :6],
}


@pytest.mark.parametrize("fault", PADDED)
def test_padding_never_changes_an_answer(check, fault):
    status = check(PADDED[fault], [tokens(n) for n in (4, 5, 8, 7)], pad={"x": 0})
    assert fault.strip() in status["unbatched_reason"]


def test_a_call_that_is_too_short_fails_as_it_would_alone(share, gate):
    model = share(Applier, args=[lambda x: x @ np.ones(8)], batched=["run"], pad={"x": 0})
    good, bad = partial(model.run, np.ones((1, 8))), partial(model.run, np.ones((1, 7)))
    found = queued(model, gate, [good, good, bad, good])
    assert [type(answer) for answer in found] == [np.ndarray] * 2 + [ValueError, np.ndarray]


APART = {
    "got no rows in 'mask', 'x'": (lambda x: x, ["a text", "another"]),
    "different numbers of rows": (lambda x: x, [(rows(1), rows(2))] * 2),
    "no result for each row in 'loss'": (lambda x: {"y": x, "loss": float(x.sum())}, [rows(1)] * 2),
    "no result for each row in 'extra'": (
        lambda x: Record(x, bool(x.all())),
        [rows(1), rows(1, 1)],
    ),
    "more rows than max_batch": (lambda x: x, [rows(33)]),
    "does not name as rows": (lambda x: x, [call(rows(1), scale=n) for n in (1, 2)]),
    "shapes of its rows": (lambda x: x, [rows(1, width=n) for n in (1, 2)]),
    "raised in a batch": (lambda x: x.reshape(1, 3), [rows(1)] * 3),
}


@pytest.mark.parametrize("reason", APART)
def test_status_says_why_a_call_ran_alone(check, driver, reason):
    status = check(*APART[reason])
    assert reason in status["unbatched_reason"] and status["unbatched_reason"].startswith("run ")
    assert sum(status["ran_alone"].values()) == status["batch_sizes"][1]
    assert reason in cli("status", "--address", driver.address).stdout


@pytest.mark.parametrize(
    ("reason", "pad", "calls"),
    [
        ("0.5 is no value of int64", {"ids": 0.5, "mask": 0}, [tokens(3), tokens(4), tokens(5)]),
        ("got a list where", {"ids": 0}, [{"ids": [[1, 2]]}]),
        ("padded lengths", {"x": 0}, [tokens(3), tokens(30)]),
    ],
)
def test_status_says_why_padding_does_not_help(check, reason, pad, calls):
    assert reason in check(lambda x: x, calls, pad=pad)["unbatched_reason"]


def test_status_says_that_a_shared_array_keeps_a_call_apart(check):
    status = check(lambda x, out: x, [call(rows(1), out=nnburst.empty(1))])
    assert "cannot be compared" in status["unbatched_reason"]


def test_a_lone_caller_has_nothing_to_mend(share, driver):
    share(name="lone", batched=["double"]).double([1])
    status = driver.model("lone")
    assert status["unbatched_reason"] == "" and "no waiting call" in next(iter(status["ran_alone"]))


def test_parts_and_streams_in_a_batch_stay_in_the_worker(share, gate):
    class Holder(Tool):
        def open(self, rows):
            self.batches.append(len(rows))
            return {"locks": [self.lock] * len(rows), "items": [iter([row]) for row in rows]}

        def reuse(self, rows):
            self.kept = self.kept or SimpleNamespace()
            self.kept.rows = rows
            return self.kept

    holder = share(Holder, batched=["open", "reuse"])

    def read(row):
        found = holder.open([row])
        return found["locks"][0].locked(), list(found["items"][0])

    assert queued(holder, gate, [partial(read, n) for n in range(3)]) == [
        (False, [n]) for n in range(3)
    ]
    assert holder.batches == [1, 2]
    parts = queued(holder, gate, [partial(holder.reuse, [n]) for n in range(3)])
    assert all(part is holder.kept for part in parts)


def test_a_class_of_the_script_batches_across_processes(share, gate, driver):
    model = share(name="scripts", batched=["echo"])
    script = """
        import dataclasses
        @dataclasses.dataclass
        class Observation:
            values: list
        model = nnburst.share(
            "tests.support.objects:Tool", name="scripts", batched=["echo"], address=sys.argv[1]
        )
        given = Observation([os.getpid()])
        print(model.echo(given) == given, flush=True)
        for _ in sys.stdin:
            assert model.echo(given) == given
            print(flush=True)
    """
    with client(script, driver.address) as one, client(script, driver.address) as other:
        assert [child.stdout.readline() for child in (one, other)] == ["True\n"] * 2

        def call_together():
            with busy(model, gate):
                for child in one, other:
                    print(file=child.stdin, flush=True)
                driver.status()
            assert [child.stdout.readline() for child in (one, other)] == ["\n"] * 2
            return 2 in driver.model("scripts")["batch_sizes"]

        eventually(call_together)
        finish(one), finish(other)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batched": {"double": ["row"]}}, "no parameter of double; it has 'rows', 'plus'"),
        ({"batched": {"double": []}}, "names of the arguments of 'double'"),
        ({"batched": {"double": [0]}}, "names of the arguments of 'double'"),
        ({"batched": [len]}, "a list of methods"),
        ({"batched": True}, "a list of methods"),
        ({"pad": {"rows": 0}}, "only batches are padded"),
        ({"batched": ["double"], "pad": ["rows"]}, "from names to numbers"),
        ({"batched": ["double"], "pad": {"rows": 0}, "stateful": True}, "enter the state"),
    ],
)
def test_bad_settings_are_refused(share, keywords, message):
    with pytest.raises(nnburst.InvalidArgumentError, match=message):
        share(**keywords)


def test_a_row_that_cannot_be_pickled_is_named(share):
    with pytest.raises(nnburst.InvalidArgumentError, match="argument 'rows' of double"):
        share(batched=["double"]).double(rows=[(n for n in ())])


def test_the_config_names_rows_and_padding(start_driver, folder, gate):
    (folder / "tests").symlink_to(ROOT / "tests")
    (folder / "config.toml").write_text(
        "[models.tool]\nfactory = 'tests.support.objects:Tool'\n"
        "batched = { double = ['rows'] }\npad = { rows = 0 }\n"
    )
    driver = start_driver("--config", folder / "config.toml")
    with nnburst.share(name="tool", address=driver.address) as tool:
        given = [rows(1, width=n) for n in (1, 2, 3, 4)]
        assert_same(
            queued(tool, gate, [partial(tool.double, x) for x in given]), [2 * x for x in given]
        )
        assert 2 in driver.model("tool")["batch_sizes"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("way", ["keywords", "encoding"])
def test_a_transformers_model_takes_its_tokens(share, gate, driver, name, way, device):
    with warnings.catch_warnings(action="ignore"):
        torch, transformers = need_module("torch"), need_module("transformers")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    class Bert(transformers.BertModel):
        hold = Tool.hold

        def encode(self, tokens):
            return self(**tokens)

    def build():
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2
        )
        return Bert(config).eval().to(device)

    def tokenize(length):
        ids = torch.randint(1, 50, (1, length))
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return transformers.BatchEncoding(given).to(device)

    names = ["input_ids", "attention_mask", "token_type_ids"]
    batched = {"__call__": names, "encode": ["tokens"]}
    model, own = share(build, name=name, batched=batched, pad=dict.fromkeys(names, 0)), build()

    def run(model, tokens):
        with torch.no_grad():
            if way == "keywords":
                return model(**tokens, output_hidden_states=True)
            return model.encode(tokens)

    for _ in range(12):
        given = [tokenize(length) for length in (3, 8, 5, 6)]
        found = queued(model, gate, [partial(run, model, tokens) for tokens in given])
        assert_same(found, [run(own, tokens) for tokens in given])
    status = driver.model(name)
    assert (status["batch_sizes"][4], status["unbatched_reason"]) == (11, "")
