"""`check` passes a sound cluster, names what is wrong with another, and describes the wire."""

import re

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.check import collectives
from MaxText.check.loss import _on_one_device, tiny_config
from MaxText.check.setup import differences
from MaxText.toolkit import Target, Topology
from MaxText.toolkit.hardware.wire import KINDS, Group
from MaxText.training.job import make_job
from tests.commands import command, two_processes
from tests.support import TINY, arguments, h100_job, needs_gpu_compiler, tiny_job

TWO_HOSTS = {"script": "tools/check.py", "topology": "2x1", "dcn_fsdp_parallelism": 2}


def test_two_processes_pass_and_write_a_cluster_file(tmp_path):
    with two_processes(tmp_path, **TWO_HOSTS) as (leader, peer):
        assert (leader.wait(240), peer.wait(30)) == (0, 0), leader.said
    passed = re.findall(r"^PASS  (\w+)", leader.said, re.MULTILINE)
    assert passed == ["versions", "processes", "folder", "collectives", "loss"]
    assert "processes: 2" in leader.said and "fsdp, in groups of 2" in leader.said
    assert "The times mean nothing: they were taken on CPUs" in leader.said
    assert "PASS" not in peer.said
    [file] = (tmp_path / "run").iterdir()
    link = Target.load("4x8", cluster=str(file)).cluster.across_domains
    assert file.name == "meaningless.yml" and link != Target.load("4x8").cluster.across_domains


def test_processes_with_other_keys_and_folders_fail(tmp_path):
    own = {"M_BASE_OUTPUT_DIRECTORY": str(tmp_path / "local"), "M_STEPS": "7"}
    with two_processes(tmp_path, own, **TWO_HOSTS) as (leader, peer):
        assert (leader.wait(120), peer.wait(30)) == (1, 1), leader.said
    assert "steps: 150001 in process 0; 7 in process 1" in leader.said
    assert "process 1 cannot see what process 0 writes there" in leader.said
    assert "error: The check has failed: processes, folder." in leader.said


def test_a_collective_that_delivers_wrong_values_fails_two_stages(tmp_path, monkeypatch):
    sound = jax.lax.all_gather
    monkeypatch.setattr(jax.lax, "all_gather", lambda *a, **k: sound(*a, **k)[::-1])
    monkeypatch.setattr(collectives, "SMALL_SIZES", (2**16,))
    keys = TINY | {"topology": "1x2", "base_output_directory": tmp_path}
    result = command("check", *arguments(**keys), status=1)
    assert "wrong values from all-gather of 64 KiB in process 0." in result.out
    assert "away from that of one device" in result.out
    assert "The check has failed: collectives, loss." in result.err


def test_times_that_mean_something_are_of_several_collectives_at_a_time(monkeypatch):
    monkeypatch.setattr(collectives, "SIZES", (2**16,))
    monkeypatch.setattr(collectives, "_seconds", lambda program, operands: 5e-6 * len(operands))
    job = tiny_job("1x6", ici_data_parallelism=3)
    mesh = collectives.groups_of(job.mesh, job.topology)["data"]
    timed = collectives.time_group("data", mesh, meaningful=True)
    assert timed.times_us == {kind: {65532: pytest.approx(5)} for kind in KINDS}
    assert not timed.wrong and collectives.first_group(timed) == [0, 2, 4]


def test_a_rehearsal_is_refused():
    result = command("check", "demo.yml", "rehearse=true", status=2)
    assert "check tries a real cluster" in result.err


def test_a_package_that_one_host_lacks_is_a_difference():
    everyone = [{"jax": "1", "nccl": "2"}, {"jax": "1"}, {"jax": "1", "nccl": "2"}]
    assert differences(everyone) == "nccl: 2 in processes 0, 2; none in process 1"
    assert not differences(everyone[::2])


def test_the_file_gives_back_the_wire_that_was_timed(tmp_path):
    (slow := tmp_path / "slow.yml").write_text(
        "format: 1\nextends: h100\nwithin_domain: {latency_us: 9, gbytes_per_s: 200}\n"
        "across_domains: {latency_us: 250, gbytes_per_s: 11, all_reduce_gain: 1.3}"
    )
    target, groups = Target.load("4x8", cluster=str(slow)), [range(8), range(32), range(0, 32, 8)]

    def times(cluster, group, sizes):
        curves = {kind: cluster.curve(kind, Group.of(group, target.topology)) for kind in KINDS}
        return {kind: {size: curves[kind](size) for size in sizes} for kind in KINDS}

    timed = [(group, times(target.cluster, group, collectives.SIZES)) for group in groups]
    (file := tmp_path / "cluster.yml").write_text(target.cluster_file("A heading.", timed))
    written, others = Target.load("4x8", cluster=str(file)).cluster, (3e5, 1e7, 4e8)
    assert "measured; across domains: the file's 250 us and 11 GB/s" in str(written)
    for group in groups:
        for kind, expected in times(target.cluster, group, others).items():
            assert times(written, group, others)[kind] == pytest.approx(expected, rel=1e-3)


@pytest.fixture(scope="module")
def job():
    keys = {"ici_tensor_parallelism": 4, "dcn_fsdp_parallelism": 3, "base_emb_dim": 768}
    return h100_job("6x8", **keys, dcn_expert_parallelism=2, num_experts=2)


@needs_gpu_compiler
def test_the_tiny_model_fits_an_odd_mesh(job):
    tiny = make_job(tiny_config(job), Topology.in_order(job.mesh.devices.flat), job.topology)
    assert tiny.mesh == job.mesh and tiny.overlap.mode == "microbatch"
    assert _on_one_device(tiny).global_rows == tiny.global_rows


@pytest.mark.parametrize("kind", KINDS)
@needs_gpu_compiler
def test_xla_keeps_each_timed_collective_apart(job, kind):
    mesh = collectives.groups_of(job.mesh, job.topology)["tensor"]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    operands = [jax.ShapeDtypeStruct((4 * 48, 64), "float32", sharding=sharding)] * 3
    text = collectives.compile_copies(kind, mesh, operands).as_text()
    assert len(re.findall(rf"[ -]{kind}(-start)?\(", text)) == 3


@needs_gpu_compiler
def test_a_slow_link_is_a_warning_beside_the_speed_to_expect(job):
    target = Target.load("6x8")
    mesh = collectives.groups_of(job.mesh, job.topology)["across domains"]
    usual = {kind: target.collective_us(kind, 2**29, mesh, "group") for kind in KINDS}
    times = {kind: {2**29: us * (3 if kind == "permute" else 1)} for kind, us in usual.items()}
    timed = collectives.Timed("across domains", mesh, times, [])
    table, warning = collectives.findings(timed, target, meaningful=True)
    assert re.search(r"permute +36,091 +14.9 +44.6", table.text)
    assert warning.verdict == "WARN" and "cluster=h100 in permute." in warning.text
    assert collectives.first_group(timed) == list(range(0, 48, 8))
