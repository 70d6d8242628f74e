"""gs:// paths, through the real clients and a server on loopback."""

import json
import os
import threading
from unittest import mock

import fsspec.config
import pytest

from MaxText.data.files import find_files
from MaxText.data.tokenizer.byte import BOS, EOS
from MaxText.errors import UserError
from tests.commands import command, metric, train, two_processes
from tests.data.corpora import first_row, parquet, prose, source_of
from tests.fake_bucket import Blob, FakeBucket
from tests.search.test_tune import SHORT, tune_with_model
from tests.support import needs_gpu_compiler

OUT = {"base_output_directory": "gs://bucket/out", "metrics_file": "gs://bucket/out/metrics.jsonl"}
SAVED = "out/run/checkpoints/"


@pytest.fixture(scope="module")
def server():
    """One for all tests, since the clients read its address once."""
    with FakeBucket() as server, mock.patch.dict(os.environ, server.environ):
        fsspec.config.set_conf_env(fsspec.config.conf)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(server):
    server.blobs.clear()
    server.refusal = lambda method, name: None
    return server


def steps_in(bucket, marker=""):
    names = (n.removeprefix(SAVED) for n in list(bucket.blobs) if n.startswith(SAVED))
    steps = (name.partition("/") for name in names)
    return sorted(
        {int(step) for step, _, rest in steps if step.isdecimal() and marker in ("", rest)}
    )


def committed(bucket):
    return steps_in(bucket, "commit_success.txt")


def losses(bucket):
    lines = bucket.blobs["out/metrics.jsonl"].content.splitlines()
    return [line["learning/loss"] for line in map(json.loads, lines)]


def test_files_are_read_and_their_changes_seen(bucket):
    bucket.put("data/a.parquet", parquet([{"text": "one"}]))
    bucket.put("data/b.txt", b"two")
    assert first_row("gs://bucket/data/*") == [[BOS, *b"one", EOS], [BOS, *b"two", EOS]]
    _, text = find_files("gs://bucket/data/*", "train_files")
    bucket.blobs["data/b.txt"] = Blob(b"ten", 99, "2099-01-01T00:00:00.000Z")
    assert text.has_changed()
    assert first_row("gs://bucket/data/*")[1] == [BOS, *b"ten", EOS]
    with pytest.raises(UserError, match="no file matches gs://bucket/other"):
        source_of("gs://bucket/other/*")
    with pytest.raises(UserError, match="for each level"):
        source_of("gs://bucket/**/*.txt")


def test_two_processes_are_killed_and_one_resumes_with_nothing_lost(bucket, tmp_path):
    bucket.put("data/a.txt", prose(2000).encode())
    run = {"dataset_type": "files", "train_files": "gs://bucket/data/*", "learning_rate": 1e-4}
    saving = OUT | {"checkpoint_period": 2, "max_num_checkpoints_to_keep": 1}
    job = {"topology": "2x1", "dcn_fsdp_parallelism": 2, "per_device_batch_size": 2}
    # The job hangs on to the one request that would commit step 6.
    bucket.refusal = lambda method, name: (
        503 if method == "POST" and name == f"{SAVED}6/commit_success.txt" else None
    )
    with two_processes(tmp_path, **run | saving | job) as (leader, _):
        leader.until(lambda: f"{SAVED}6/items/commit_success.txt" in bucket.blobs)
    assert committed(bucket) == [4] and steps_in(bucket) == [4, 6]

    bucket.refusal = lambda method, name: None
    out = train(tmp_path, steps=8, profiler="xplane", profiler_steps=1, **run | saving).out
    assert f"Removed gs://bucket/{SAVED}6" in out and "resuming at step 5" in out
    assert steps_in(bucket) == committed(bucket) == [7]
    train(tmp_path, steps=8, **run)
    assert losses(bucket) == pytest.approx(list(metric(tmp_path).values()), rel=1e-4)
    assert sum("tfevents" in name for name in bucket.blobs) == 2

    assert json.loads(command("report", "gs://bucket/out/run", "--json").out)["steps"] == 1
    command("convert", "gs://bucket/out/run", tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").exists()


@pytest.fixture(scope="module")
def three_steps(server, tmp_path_factory):
    server.blobs.clear()
    server.refusal = lambda method, name: None
    train(tmp_path_factory.mktemp("three_steps"), steps=3, **OUT)
    return dict(server.blobs)


@pytest.mark.parametrize("status", [403, 405], ids=["OSError", "the client's own error"])
@pytest.mark.parametrize("part", ["", "*", "commit_success", "record.json", "manifest", "metrics"])
def test_a_refusal_is_not_taken_for_damage_or_for_absence(
    three_steps, bucket, tmp_path, status, part
):
    bucket.blobs.update(three_steps)
    # Where an object is refused, gcsfs asks for a listing instead.
    listing = part in ("commit_success", "record.json", "metrics")
    bucket.refusal = lambda method, name: (
        status if part in name or (listing and name.endswith("/*") and "/2/" in name) else None
    )
    result = train(tmp_path, steps=5, status=2, **OUT)
    assert "gs://bucket/out" in result.err and "damaged" not in result.err
    assert "completed step" not in result.out
    assert bucket.blobs == three_steps


def test_training_outlives_its_metrics_but_not_a_failed_save(three_steps, bucket, tmp_path):
    bucket.blobs.update(three_steps)
    bucket.refusal = lambda _, name: 405 if "tfevents" in name or f"{SAVED}6/" in name else None
    result = train(tmp_path, steps=7, checkpoint_period=4, status=1, **OUT)
    assert "is behind until the next upload" in result.out
    assert "The checkpoint of step 6 could not be written" in result.err
    assert f"The last checkpoint is gs://bucket/{SAVED}4" in result.err
    assert len(losses(bucket)) == 7


def test_a_command_with_no_access_says_so(bucket):
    bucket.refusal = lambda method, name: 405
    assert "A request to a bucket failed" in command("report", "gs://bucket/out", status=1).err


@needs_gpu_compiler
def test_tune_resumes_from_a_bucket_and_train_follows_it(bucket, tmp_path):
    tune_with_model("gs://bucket/out", {"overlap=none": -20})
    result, asked = tune_with_model("gs://bucket/out", {"overlap=none": -20})
    assert "Resuming" in result.out and not asked
    assert "overlap:  none" in train(tmp_path, tuning="gs://bucket/out/run", **SHORT).out
