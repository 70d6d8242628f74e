import csv
import re
from dataclasses import replace

import pytest

from MaxText.errors import UserError
from MaxText.toolkit import Topology
from MaxText.toolkit.hardware.cluster_file import KINDS, load_cluster

MIB = 2**20
POD = Topology(32, 8)
HOST, RAIL = range(8), range(0, 256, 8)
H100 = load_cluster("h100")
EXTENDS = "format: 1\nextends: h100\n"


def all_gather_output(hosts=4, per_host=1):
    """What nccl-tests prints for a wire of 20 us and 10 GB/s of algorithm bandwidth."""
    ranks = hosts * per_host
    lines = ["# Collective test starting: all_gather_perf", "# Using devices"]
    lines += [
        f"#  Rank {i:2} Group  0 Pid 4242 on  node{i // per_host} device  0 [0x18] NVIDIA H100"
        for i in range(ranks)
    ]
    lines += [
        "node0:4242:4242 [0] NCCL INFO Using network IB",
        "#   size   count   type   redop   root" + "   time   algbw   busbw #wrong" * 2,
        "#    (B)  (elements)" + "   (us)  (GB/s)  (GB/s)" * 2,
    ]
    for size in (0, MIB, 4 * MIB, 64 * MIB):
        time_us = 20 + size / 1e4
        algbw = size / time_us / 1e3
        result = f"  {time_us:.2f}  {algbw:.2f}  {algbw * (ranks - 1) / ranks:.2f}  N/A"
        lines.append(f"  {size}  {size // 4 // ranks}  float  none  -1{result}{result}")
    return "\n".join([*lines, "# Avg bus bandwidth    : 5.1", ""])


def load(folder, text):
    (folder / "mine.yml").write_text(text)
    return load_cluster(folder / "mine.yml")


def load_run(folder, output, link="across_domains", kind="all-gather", more=""):
    (folder / "run.txt").write_bytes(output if isinstance(output, bytes) else output.encode())
    return load(folder, f"{EXTENDS}{link}:\n  nccl_tests:\n    {kind}: run.txt\n{more}")


def test_reproduces_every_published_measurement(shared_data):
    rows = list(csv.DictReader((shared_data / "nccl_h100.csv").read_text().splitlines()))
    rows = [row for row in rows if row["op"] != "collective-permute" or row["pattern"] == "ring"]
    assert len(rows) == 13 * 22
    for row in rows:
        kind, ranks = row["op"].removeprefix("collective-"), range(int(row["devices"]))
        time_us = H100.time_us(kind, int(row["full_bytes"]), ranks, POD)
        assert time_us == pytest.approx(float(row["time_us"]))


@pytest.mark.parametrize(
    ("size", "ranks", "expected"),
    [
        (96 * MIB, 8, (213.57 + 390.24) / 2),
        (4096 * MIB, 8, 2 * 5343.36),
        (4, 8, 31.94),
        (2048 * MIB, 72, 5343.36 * (71 / 72) / (7 / 8)),
        (2048 * MIB, 1, 0),
    ],
)
def test_interpolates_and_extrapolates_within_a_domain(size, ranks, expected):
    time_us = H100.time_us("all-gather", size, range(ranks), Topology(1, 72))
    assert time_us == pytest.approx(expected, rel=1e-3)


def test_a_group_between_two_measured_ones_lies_between_them():
    four, six, eight = (H100.time_us("all-gather", 1024 * MIB, range(n), POD) for n in (4, 6, 8))
    assert four < six < eight


@pytest.mark.parametrize(
    ("kind", "share"),
    list(zip(KINDS, [31 / 32, 31 / 32, 2 * 31 / 32 / 1.139, 31 / 32, 1], strict=True)),
)
def test_one_rank_in_each_domain_has_one_nic(kind, share):
    assert H100.time_us(kind, 9e8, RAIL, POD) == pytest.approx(100 + 2e4 * share)


def test_the_link_follows_placement_not_size():
    assert H100.time_us("all-gather", 1024 * MIB, HOST, POD) == pytest.approx(2730.3)
    assert H100.time_us("all-gather", 1024 * MIB, RAIL[:8], POD) > 20_000


def test_several_ranks_in_a_domain_share_its_nics_until_nvlink_is_the_limit():
    size = 2048 * MIB
    two_by_two = [0, 1, 8, 9]
    assert H100.time_us("all-gather", size, two_by_two, POD) == pytest.approx(
        100 + size * 3 / 4 / 90e3
    )
    assert H100.time_us("all-to-all", size, two_by_two, POD) == pytest.approx(100 + size / 2 / 45e3)
    nvlink_us = H100.time_us("all-gather", size, HOST, POD)
    assert H100.time_us("all-gather", size, range(16), POD) > nvlink_us
    assert H100.time_us("all-gather", size, range(32), Topology(2, 16)) > nvlink_us


def test_ranks_must_be_in_the_topology():
    with pytest.raises(ValueError, match="32x8"):
        H100.time_us("permute", 1, [0, 256], POD)


def test_h200_has_the_same_wire_and_says_what_is_assumed():
    h200 = load_cluster("H200")
    assert (h200.within_domain, h200.across_domains) == (H100.within_domain, H100.across_domains)
    assert "within a domain: measured; across domains: assumed 100 us and 45 GB/s" in str(h200)


def test_a_bandwidth_replaces_an_inherited_table(tmp_path):
    cluster = load(tmp_path, EXTENDS + "within_domain: {latency_us: 5, gbytes_per_s: 100}")
    assert cluster.time_us("all-gather", 8e8, HOST, POD) == pytest.approx(7005)
    assert cluster.within_domain.sms == 24


@pytest.mark.parametrize(
    "save",
    [
        str,
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: re.sub(r"(?m)^(?=.)", "[1,0]<stdout>:", text),
        lambda text: re.sub(r"(?m)^(?=.)", " 0: ", text),
        lambda text: re.sub(r"Group  0|redop   root|none  -1|# Collective.*", "", text),
    ],
    ids=["plain", "windows", "mpirun", "srun", "old"],
)
def test_reads_nccl_tests_as_printed(tmp_path, save):
    cluster = load_run(tmp_path, save(all_gather_output()))
    for size in (1024, 2 * MIB, 64 * MIB):
        time_us = cluster.time_us("all-gather", size, RAIL[:4], POD)
        assert time_us == pytest.approx(20 + size / 1e4, rel=0.02)
    assert cluster.time_us("permute", MIB, RAIL, POD) == H100.time_us("permute", MIB, RAIL, POD)
    assert "all-gather measured, otherwise assumed" in str(cluster)


def test_a_run_on_whole_hosts_prices_one_nic(tmp_path):
    cluster = load_run(tmp_path, all_gather_output(hosts=2, per_host=8))
    whole, rail = (cluster.time_us("all-gather", 64 * MIB, r, POD) for r in (range(16), [0, 8]))
    assert whole == pytest.approx(20 + 64 * MIB / 1e4)
    assert rail == pytest.approx(whole * (1 / 2) / (15 / 16 / 8))


def test_beside_compute_few_sms_limit_whole_hosts_unless_the_network_is_measured(tmp_path):
    def slowdown(cluster, ranks):
        gather = "all-gather", 1024 * MIB, ranks, POD
        return cluster.time_beside_compute_us(*gather) / cluster.time_us(*gather)

    assert slowdown(H100, HOST) == slowdown(H100, RAIL) == 1
    assert 1.7 < slowdown(H100, range(16)) < 2
    fast = load_run(tmp_path, all_gather_output(hosts=16))
    fast = replace(fast, across_domains=replace(fast.across_domains, sms=1))
    assert slowdown(fast, range(16)) == 1


def test_a_domain_may_span_hosts(tmp_path):
    output = all_gather_output(hosts=2, per_host=4)
    cluster = load_run(tmp_path, output, "within_domain", more="hosts_per_domain: 18")
    assert cluster.time_us("all-gather", MIB, HOST, POD) == pytest.approx(124.86)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", " is empty"),
        ("# a comment", ", line 1: `format` is missing"),
        ("- a", ", line 1: the file must hold"),
        ("format: 2\nnew_key: 1", ", line 1: this version reads format 1"),
        ("format: 1", ", line 1: `shared_memory_kib` is missing"),
        ("format: 1\nextends: a100", ", line 2: cannot extend `a100`. Use one of h100, h200"),
        (EXTENDS + "extends: h200", ", line 3: extends is set a second time"),
        (EXTENDS + "across_domains:\n\tsms: 1", ", line 4: .*\n.* indented with spaces"),
        (
            EXTENDS + "across_domains:\n  latency: 1",
            ", line 4: unknown key `latency`. Use .*latency_us",
        ),
        (EXTENDS + "across_domains:\n  gbytes_per_s: 45,5", ", line 4: .* Write a plain number"),
        (EXTENDS + "across_domains:\n  gbytes_per_s: 0", ", line 4: .* Write a plain number"),
        (EXTENDS + "across_domains:\n  sms: 1.5", ", line 4: .* whole number"),
        (EXTENDS + "within_domain:\n  gbytes_per_s: 9", ", line 3: .* Give both"),
        (EXTENDS + "within_domain:\n  nccl_tests:\n    permute: x", ", line 5: .*x is not a file"),
    ],
)
def test_a_bad_cluster_file_is_located(tmp_path, text, message):
    with pytest.raises(UserError, match=f"mine.yml{message}"):
        load(tmp_path, text)


RUN = all_gather_output()


@pytest.mark.parametrize(
    ("output", "listed", "message"),
    [
        ("", {}, "run.txt, line 1: it ends without results"),
        (RUN[: RUN.index(f"  {64 * MIB}")], {}, "run.txt, line 12: .* 16 MiB"),
        (RUN[: RUN.rindex("  N/A")], {}, "run.txt, line 13: this row is cut short"),
        (RUN.replace("124.86", "124,86"), {}, "run.txt, line 11: this row"),
        (RUN + RUN, {}, "run.txt, line 17: a second run"),
        (re.sub("#  Rank.*", "", RUN), {}, "run.txt, line 10: .*`# Rank` lines"),
        (RUN, {"kind": "all-to-all"}, "run.txt, line 1: this is all_gather_perf"),
        (RUN.split("\n", 1)[1], {"kind": "all-reduce"}, "run.txt, line 10: busbw / algbw"),
        (RUN, {"link": "within_domain"}, "mine.yml, line 5: .* under across_domains"),
    ],
    ids=range(9),
)
def test_bad_nccl_tests_output_is_located(tmp_path, output, listed, message):
    with pytest.raises(UserError, match=message):
        load_run(tmp_path, output, **listed)


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(UserError, match="h100, h200"):
        load_cluster("a100")
