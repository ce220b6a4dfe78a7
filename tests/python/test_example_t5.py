"""The T5 example, for a few steps, and its reader of the user's file."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PAIRS = [("Good morning, Zoë", "Guten Morgen"), ('She said "yes"; twice', "ja")]
TSV = 'Good morning, Zoë\tGuten Morgen\nShe said "yes"; twice\tja\n'


def run_example(*arguments, launcher=(), environment=None, succeeds=True):
    command = [sys.executable, *launcher, EXAMPLES / "finetune_t5.py", *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (environment or {}), timeout=1200
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def printed(label, output):
    return re.search(rf"{label}:?\s+(\S+)", output)[1]


def test_real_weights_learn_and_two_runs_share_their_checksum(device):
    first, second = (
        run_example("--steps=3", "--batch-size=4", f"--device={device}") for _ in range(2)
    )
    assert device == "cuda" or "Fine-tuning google-t5/t5-small" in first
    assert printed("Checksum of the weights", first) == printed("Checksum of the weights", second)
    assert float(printed("Loss after", first)) < float(printed("Loss before", first))
    for gradient in ("all parameters", "encoder bias table", "decoder bias table"):
        assert float(printed(gradient, first)) < 1e-3
    calls = re.search(r"Calls to trueattn: encoder (\d+), decoder (\d+), cross (\d+)", first)
    assert all(int(count) >= 6 * 3 for count in calls.groups())


def test_two_processes_train_on_a_file_and_save(tmp_path):
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=384, decoder_start_token_id=0, **sizes)
    transformers.set_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "start")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "start")
    (tmp_path / "pairs.tsv").write_text(TSV, "utf-8")
    output = run_example(
        *(tmp_path / "pairs.tsv", "--model", tmp_path / "start", "--output", tmp_path / "end"),
        *("--steps=5", "--batch-size=1", "--learning-rate=0.02"),
        launcher=(
            *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        ),
        environment={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert "on 2 pairs, in 2 cpu process" in output
    assert float(printed("Loss after", output)) < float(printed("Loss before", output))
    assert (tmp_path / "end" / "model.safetensors").exists()


def test_the_demonstration_goes_on_without_the_real_weights_and_waits_passively(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "OMP_DISPLAY_ENV": "verbose"}
    output = run_example("--steps=1", "--batch-size=2", "--max-length=8", environment=offline)
    assert "Fine-tuning t5-small with random weights" in output
    assert "cut to --max-length" in output
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", output)) == {"0"}


@pytest.fixture(scope="module")
def read_pairs():
    spec = importlib.util.spec_from_file_location("text_pairs", EXAMPLES / "text_pairs.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.read_pairs


JSON_RECORDS = [
    '{"source": "Good morning, Zoë", "target": "Guten Morgen"}',
    '{"Target": "ja", "id": 2, "Source": "She said \\"yes\\"; twice"}',
]
FILES = {
    "plain.tsv": TSV.encode(),
    "windows.txt": TSV.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
    "utf16.txt": TSV.encode("utf-16"),
    "loose.tsv": f"\n{TSV}\t\n\n".replace("ë", "e\u0308").replace(" ", "\u00a0 ").encode(),
    "titled.tsv": f"My pairs\n\nSource\tTarget\n{TSV}".encode(),
    "quoted.csv": '"Good morning, Zoë",Guten Morgen\n"She said ""yes""; twice",ja'.encode(),
    "reordered.csv": (
        'id;target;source\n1;Guten Morgen;Good morning, Zoë\n2;ja;"She said ""yes""; twice"'
    ).encode(),
    "lines.jsonl": "\n".join(JSON_RECORDS).encode(),
    "array.json": f"[{','.join(JSON_RECORDS)}]".encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_file_gives_the_same_pairs(name, read_pairs, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert read_pairs(tmp_path / name) == PAIRS


def test_quotes_in_typed_text_and_a_named_encoding(read_pairs, tmp_path):
    (tmp_path / "f").write_bytes('"Hé," he said\t"Salut\n'.encode("cp1252"))
    assert read_pairs(tmp_path / "f", "cp1252") == [('"Hé," he said', '"Salut')]


@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize("header", [[], [("source", "target")]], ids=["bare", "header"])
@pytest.mark.parametrize(
    "pairs",
    [
        [('"Come in', "Herein"), ("Sit down", "Setz dich"), ('Please"', "Bitte")],
        [("Come in", '"Herein'), ("Sit down", "Setz dich"), ("Please", 'Bitte"')],
    ],
    ids=["in sources", "in targets"],
)
def test_a_quotation_over_three_lines_merges_nothing(
    separator, header, pairs, read_pairs, tmp_path
):
    path, first = tmp_path / "f", len(header) + 2
    path.write_text("\n".join(map(separator.join, [*header, ("a", "b"), *pairs])))
    with pytest.raises(ValueError, match=f"line {first} opens .* closes on line {first + 2}"):
        read_pairs(path)
    assert read_pairs(path, quotes="text") == [("a", "b"), *pairs]
    assert len(read_pairs(path, quotes="cells")) == 2


@pytest.mark.parametrize("separator", "\t,")
def test_a_spreadsheets_cell_may_hold_line_breaks(separator, read_pairs, tmp_path):
    (tmp_path / "f").write_text(f'"Yes, Bob,\nhello"{separator}"Ja, Bob,\n\nnun, hallo"\n')
    assert read_pairs(tmp_path / "f") == [("Yes, Bob, hello", "Ja, Bob, nun, hallo")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.tsv", b"", "holds no pairs"),
        ("f.tsv", b"a\tb\nc\n", "line 2 has 1 column"),
        ("f.tsv", b"a\tb\nc\td\te\n", "line 2 has 3 column"),
        ("f.tsv", b"a\tb\n\n\td\n", "line 3 has no source"),
        ("f.tsv", b"a\tb\nZo\xeb\td\n", "line 2 is not utf-8 text.*--encoding"),
        ("f.tsv", "a\tb".encode("utf-16-le"), "NUL.*--encoding"),
        ("f.tsv", b'"a\tb\nnote\nc"\td\n', "line 1 opens a quotation"),
        ("f.csv", b'"Well, a,b\nc, d\ne",f\n', "line 1 opens a quotation"),
        ("f.csv", b'"a, b\nc, d\ne", f\n', "line 1 opens a quotation"),
        ("f.csv", b'source,target,note\na,"b,n\nc,d\ne,f",n', "line 2 opens .* on line 4"),
        ("f.csv", b'a,b\n"c,d\ne,f\n', "line 2 is not valid CSV"),
        ("f.csv", b"a,b;c\nd;e,f\n", "comma or the semicolon"),
        ("f.csv", b"source,target\nwell, yes,ja\n", "line 2 has more columns"),
        ("f.jsonl", b'{"source": "a", "target": "b"}\n{"source"\n', "line 2 is not valid JSON"),
        ("f.jsonl", b'{"source": "a", "target": null}', "record 1 lacks"),
    ],
)
def test_a_doubtful_file_gets_its_line_named(name, content, message, read_pairs, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_pairs(tmp_path / name)
