"""The benchmark on tiny problems: what it counts and compares, never how long anything takes."""

import json
from argparse import Namespace

import pytest
import torch

from bench import contenders, measure, targets, workloads
from bench.__main__ import main
from bench.commands import functions, generate, sequences
from bench.problem import Problem, Reference

EVERYTHING = "batch=2,heads=4,kv_heads=2,q_len=40,dim=16,causal,window=9,documents=25+15,key_mask"


def test_the_report(tmp_path, device, capsys):
    line = f"name=tiny,{EVERYTHING},bias=11qk"
    options = ["--mode=step", "--dtype=bfloat16", "--rounds=1", f"--report={tmp_path}"]
    main([line, f"--device={device}", *options])
    assert (tmp_path / "report.md").read_text() == capsys.readouterr().out
    assert "tiny" in (tmp_path / f"{device}-bfloat16.svg").read_text()
    measured, verdicts = json.loads((tmp_path / "report.json").read_text())["tables"]
    rows = {row["contender"]: row for row in measured["rows"]}
    assert rows.keys() == {"trueattn", *contenders.importable_peers(device)}
    assert rows["trueattn"]["repeats"]
    assert all(1e-4 < row["error"] < 2e-2 for row in rows.values() if "refusal" not in row)
    assert verdicts["rows"]


@pytest.fixture
def table_of(tmp_path, device):
    def run(*arguments):
        main([*arguments, f"--device={device}", "--rounds=1", f"--report={tmp_path}"])
        (table,) = json.loads((tmp_path / "report.json").read_text())["tables"]
        return table["rows"]

    return run


def test_memory_is_less_than_that_of_the_scores(table_of):
    (row,) = table_of("memory", "--length=4096")
    assert 0 <= row["value"] < 4096**2 * 4 / 2**20


def test_host_times_both_sides_of_each_case(table_of):
    rows = table_of("host")
    assert [row["call"] for row in rows] == ["decode", "causal", "bias, dropout"]
    assert all(row["trueattn"] > 0 and row["sdpa"] > 0 for row in rows)


def test_models_are_compared_with_ours(table_of):
    ours, *stock = table_of("models", "--length=4", "--models=t5")
    assert (ours["model"], ours["attention"]) == ("t5", "trueattn")
    assert stock
    assert all(row["time / ours"] == pytest.approx(row["ms"] / ours["ms"]) for row in stock)


def test_generation_has_its_targets(table_of, monkeypatch):
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "intermediate_size": 8}
    monkeypatch.setattr(generate, "SMOLLM2", generate.SMOLLM2 | sizes)
    judged, other = table_of("generate", "--contexts", "32", "5", "--tokens=2")
    assert judged["value"] == pytest.approx(judged["sdpa ms"] / judged["trueattn ms"])
    assert (judged["context"], other["context"], other.get("target")) == (32, 5, None)


def test_sequences_have_their_targets(monkeypatch):
    sizes = sequences.Cached(batch=2, q_len=1, kv_len=32, heads=2, kv_heads=1, dim=8)
    monkeypatch.setattr(sequences, "CACHED", {"small": sizes})
    monkeypatch.setattr(sequences, "SEQUENCE_LENGTH", 8)
    monkeypatch.setattr(measure, "TURN_SECONDS", 1e-4)
    tables = sequences.run(Namespace(device="cpu", dtype=None, rounds=1, sequences=2))
    assert [{row["target"] for row in table.rows} for table in tables] == [
        {"<= 12"},
        {"<= 1.1"},
        {"<= 1.03"},
    ]


def test_functions_have_their_targets(monkeypatch):
    monkeypatch.setattr(measure, "TURN_SECONDS", 1e-4)
    parts = ["tables", "options", "host", "neighbourhood"]
    tables = list(functions.run(Namespace(device="cpu", rounds=1, side=4, parts=parts)))
    found = [{row["target"] for row in table.rows} for table in tables]
    assert found == [{"<= 1.2"}, {"<= 1.15"}, {"<= 30"}, {">= 5"}]
    assert all(row["value"] == row["ours"] / row["base"] for row in tables[0].rows)


def test_layers_are_chosen_by_name(table_of):
    (row,) = table_of("layers", "relu")
    assert (row["layer"], row["shape"]) == ("relu", "4096x1024")
    assert row["speedup"] == pytest.approx(row["torch ms"] / row["ours ms"])


def test_linear_has_a_target_at_one_row_and_at_512(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.commands.layers.LINEAR_WEIGHTS", [(16, 8)])
    options = ["--device=cpu", "--dtype=float32", "--rounds=1", f"--report={tmp_path}"]
    main(["layers", "linear", *options])
    _, forward = json.loads((tmp_path / "report.json").read_text())["tables"]
    judged = [row for row in forward["rows"] if row["met"] is not None]
    assert [row["shape"] for row in judged] == ["1x16x8", "512x16x8"]
    assert all(row["met"] == (row["speedup"] >= 0.9) for row in judged)


def test_the_tpu_benchmark_agrees_with_splash(tmp_path):
    sizes = ["--lengths=128", "--heads=1", "--rounds=1"]
    main(["tpu", "--device=tpu", "--interpret", *sizes, f"--report={tmp_path}"])
    (table,) = json.loads((tmp_path / "report.json").read_text())["tables"]
    differences = [row["difference"] for row in table["rows"] if row["options"] != "bias, dropout"]
    assert len(differences) == 4
    assert max(differences) < 2e-2


def test_a_ring_holds_less_on_each_rank(table_of, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    one, two = table_of("ring", "--length=2048", "--ranks=2")
    assert [len(row["bytes of each rank"]) for row in (one, two)] == [1, 2]
    assert two["most MiB"] < one["most MiB"]


@pytest.mark.parametrize(
    "line",
    [
        f"{EVERYTHING},bias=1hqk",
        "batch=2,heads=2,q_len=5,kv_len=300,causal,bias=b11k",
        "heads=2,q_len=300,dim=8,causal,layout=heads",
    ],
)
def test_every_contender_solves_the_same_problem(line):
    for is_step in (False, True):
        problem = Problem(workloads.parse(line), torch.float32, "cpu", is_step)
        entrants = [contenders.ours(problem), contenders.sdpa(problem, deterministic=True)]
        # FlexAttention has no backward pass on the CPU.
        entrants += [] if is_step else [contenders.flex(problem, backend="eager")]
        reference = Reference(problem)
        assert all(reference.error(entrant.results()) < 1e-5 for entrant in entrants)
    results = entrants[0].results()
    assert reference.error([*results[:-1], 2 * results[-1]]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("line", ["q_len=1,kv_len=50", "q_len=20,causal", "q_len=20"])
def test_onnx_runtime_solves_the_same_problem(line):
    if "ort" not in contenders.importable_peers("cpu"):
        pytest.skip("needs onnxruntime")
    workload = workloads.parse(f"batch=2,heads=4,kv_heads=2,{line}")
    problem = Problem(workload, torch.float32, "cpu", is_step=False)
    assert Reference(problem).error(contenders.ENTRIES["ort"].prepare(problem).results()) < 1e-5


@pytest.mark.parametrize(
    ("line", "pairs"),
    [
        ("batch=3,heads=2,q_len=300,kv_len=7", 6 * 300 * 7),
        ("q_len=300,causal", 300 * 301 // 2),
        ("q_len=300,causal,window=1", 2 * 300 - 1),
        ("q_len=10,documents=6+4", 36 + 16),
    ],
)
def test_flops_count_visible_pairs(line, pairs):
    problem = Problem(workloads.parse(line), torch.float32, "cpu", is_step=True)
    assert problem.flops() == 3.5 * 4 * 64 * pairs


def test_peak_memory_sees_what_was_freed_again(device):
    peak = measure.peak_memory(lambda: torch.ones(16 * 2**20, device=device).sum(), device)
    assert 63 <= peak / measure.MIB < 80


def test_bits_repeat_notices_a_sign():
    zeros = iter([0.0, 0.0, -0.0])
    assert not measure.bits_repeat(lambda: [torch.tensor(next(zeros))])
    assert measure.bits_repeat(lambda: [torch.rand(3)])


def test_gpu_targets_choose_their_peers():
    race = targets.Race(workloads.select(["shared-bias"], "cuda")[0], "bfloat16", "step", 1, 1)
    times = {"trueattn": 2, "flex": 2.2, "efficient-det": 6, "flash3": 1}
    race.outcomes = {n: targets.Outcome(t, repeats=n != "flex") for n, t in times.items()}

    def verdicts(kernels):
        return [(r["measure"], r["value"], r["met"]) for r in targets.table([race], kernels).rows]

    assert verdicts("portable") == [("speed over efficient-det", 3, True)]
    assert verdicts("hopper") == [
        ("speed over flex", 1.1, False),
        ("geometric mean speed", pytest.approx(1.1), False),
    ]


@pytest.mark.parametrize(("seconds", "met"), [(5e-5, True), (5e-3, False)])
def test_cpu_targets_take_the_faster_peer_and_spare_short_calls(seconds, met):
    race = targets.Race(workloads.select(["llm-512"], "cpu")[0], "float32", "forward", 1, 1)
    ratios = {"trueattn": 1, "sdpa": 2, "ort": 1.1}
    race.outcomes = {name: targets.Outcome(seconds * ratio) for name, ratio in ratios.items()}
    (row,) = targets.table([race], "cpu").rows
    assert (row["measure"], row["met"]) == ("speed over ort", met)


def test_workloads_by_name_and_class():
    names = [w.name for w in workloads.select(["masked", "bert", "packed"], "cpu")]
    assert names == ["packed", "bert"]
    assert [w.layout for w in workloads.select(["swin"], "cpu")] == ["tokens", "heads"]
    assert len(workloads.select([], "cuda")) == 14


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ("brt", "no workload is called 'brt'"),
        ("heads=2", "has no q_len"),
        ("q_len=8,hedas=2", "'hedas' is not a field"),
        ("q_len=big", "'big' is not a value for q_len"),
        ("q_len=8,heads=3,kv_heads=2", "kv_heads is 2"),
        ("q_len=8,documents=3+4", "documents is"),
        ("q_len=8,bias=hqk", "bias is 'hqk'"),
    ],
)
def test_a_bad_workload_is_named(wish, message):
    with pytest.raises(SystemExit, match=message):
        main([wish])
