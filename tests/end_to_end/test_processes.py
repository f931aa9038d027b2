"""What happens to the process: forks, Ctrl-C during the import, and memory."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import npuc as npu


@npu.jit
def doubled(x: npu.Tensor[[npu.DYNAMIC, 64], npu.f32]):
    return x * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_call_though_another_thread_was_in_a_call():
    x, stop = np.ones((512, 64), np.float32), threading.Event()
    doubled(x)

    def keep_calling():
        while not stop.is_set():
            doubled(x)

    thread = threading.Thread(target=keep_calling)
    thread.start()
    try:
        for _ in range(5):
            if (child := os.fork()) == 0:
                threading.Timer(60, os._exit, [2]).start()
                try:
                    os._exit(int(not (doubled(x[:7]) == 2).all()))
                finally:
                    os._exit(3)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()


INTERRUPTED_IMPORT = """
import signal, sys

class Interrupter:
    def find_spec(self, name, *rest):
        if name == "npuc.dialect.ops.compute":
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
try:
    import npuc
    npuc.jit
except KeyboardInterrupt:
    print("interrupted")
import npuc, numpy
print(npuc.load(sys.argv[1]).twice.reference(numpy.ones(2, numpy.float32)).tolist())
"""


def test_an_import_works_after_ctrl_c_in_the_first(tmp_path):
    (path := tmp_path / "twice.npu").write_text("kernel twice(x: f32[2]):\n    return x * 2\n")
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, str(path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split("\n")[:2] == ["interrupted", "[2.0, 2.0]"], result.stderr


@pytest.mark.parametrize("dtype", [np.int64, np.float32, np.bool_])
def test_a_view_of_a_terabyte_is_refused_with_the_limit(dtype):
    with pytest.raises(npu.NpuError, match="more than the 4293918720 bytes"):
        npu.to_device(np.broadcast_to(np.zeros(1, dtype), (2**20, 2**20)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_of_a_freed_tensor_is_given_back():
    def resident():
        with open("/proc/self/statm") as counts:
            return int(counts.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    kept, size = npu.to_device(np.ones(8, np.int32)), 512 * 2**20
    tensor = npu.to_device(np.broadcast_to(np.int32(1), (size // 4,)))
    held = resident()
    del tensor
    assert held - resident() > 0.9 * size
    assert kept.numpy().tolist() == [1] * 8
