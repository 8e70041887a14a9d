import math

import pytest

from horovod._control import FrameError
from horovod._control.cores import cpu_quota
from horovod.runner._agent.protocol import MessageDecoder, Output, Start, Stop, encode_message


def test_messages_survive_any_cut():
    messages = [Start(0, ["a b", "\udcff"], "/", {"A": "é"}, {}), Output(1, "stdout", b"\xff\0"), Stop()]
    decoder = MessageDecoder()
    stream = b"".join(map(encode_message, messages))
    decoded = [message for byte in stream for message in decoder.feed(bytes([byte]))]
    assert decoded == messages
    assert list(map(type, decoded)) == [Start, Output, Stop]


@pytest.mark.parametrize("noise", [b"Welcome to the cluster\n", b"\0\0\0\2\0\0\0\0{}"])
def test_noise_is_refused(noise):
    with pytest.raises(FrameError, match="expected a message"):
        MessageDecoder().feed(noise)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("1:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path / "membership", tmp_path) == cores
