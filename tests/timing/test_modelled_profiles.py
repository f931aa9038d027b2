"""Modelled time of compiled kernels, as users get it: profiles, traces, pictures and commands."""

import json
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import npuc as npu
from npuc.cli import main
from npuc.dialect.dtypes import Array
from npuc.dialect.machines import machine_for
from npuc.dialect.target import target_named
from npuc.runtime.profiling import modelling
from npuc.simulator.timing import TimingModel

M, K, N = npu.Dim("M"), npu.Dim("K"), npu.Dim("N")
SAMPLE = Path(__file__).parents[1] / "simulator" / "samples" / "add_one.generic.mlir"
SVG = "{http://www.w3.org/2000/svg}"
PEAK_MACS = {"npu1": 128, "npu2": 32}  # Of exact bf16, for each core and cycle.


@npu.jit
def product(a: npu.Tensor[[M, K], npu.bf16], b: npu.Tensor[[K, N], npu.bf16]):
    return a @ b


@npu.jit
def two_products(x, first, second):
    hidden = x @ first
    return hidden @ second


def ones(*shape: int) -> Array:
    return np.ones(shape, bfloat16)


def test_the_model_and_the_simulator_see_the_same_dispatch(target: str) -> None:
    a, b = ones(70, 300), ones(300, 200)
    with npu.options(target=target), npu.profile() as ran:
        product(a, b)
    with npu.options(target=target), npu.profile(run=False) as planned:
        assert not product(a, b).any()
    assert ran.timing.total.ddr_bytes == ran.ddr_bytes
    assert ran.timing.total.macs == ran.macs >= 70 * 300 * 200
    assert (planned.dispatches, planned.ddr_bytes) == (1, 0)
    without_load = ran.modelled_seconds - ran.timing.configuration_seconds
    assert planned.modelled_seconds == pytest.approx(without_load)


_sizes = st.integers(1, 1500)


@settings(max_examples=12)
@given(st.sampled_from(["npu1", "npu2"]), _sizes, _sizes, _sizes)
def test_no_time_is_under_the_roofline(target: str, m: int, k: int, n: int) -> None:
    with npu.options(target=target), npu.profile(run=False) as profile:
        product(ones(m, k), ones(k, n))
    machine, total = machine_for(target_named(target)), profile.timing.total
    computing = m * k * n / PEAK_MACS[target] / machine.target.cores / machine.clock_hertz
    reading = 2 * (m * k + k * n) / machine.ddr_bandwidth
    assert total.seconds >= total.roofline_seconds >= max(computing, reading)
    assert all(step.roofline_ratio >= 1 for step in profile.timing.steps)


def test_steps_have_source_lines_limits_and_add_up() -> None:
    with npu.profile(run=False) as profile:
        two_products(ones(512, 512), ones(512, 2048), ones(2048, 64))
    timing = profile.timing
    first, second = timing.steps
    assert "x @ first" in first.location.excerpt() and "@ second" in second.location.excerpt()
    assert first.limit == "cores" and first.seconds > 2 * second.seconds
    assert max(first.functions, key=first.functions.__getitem__).startswith("mma")
    assert timing.seconds == pytest.approx(first.seconds + second.seconds + timing.dispatch_seconds)
    assert f"test_modelled_profiles.py:{first.location.line}" in str(timing)


def test_a_faster_machine_helps_what_ddr_limits() -> None:
    totals = {}
    for machine in ("strix", "krackan-lpddr5x"):
        with npu.profile(machine, run=False) as profile:
            product(ones(1, 2048), ones(2048, 4096))
        totals[machine] = profile.timing.total
    assert totals["strix"].limit == "DDR"
    assert totals["krackan-lpddr5x"].seconds < totals["strix"].seconds


def test_loads_of_the_array_are_charged() -> None:
    small = ones(8, 8)
    product(small, small)
    with npu.profile() as profile:
        two_products(small, small, small.astype(np.float32))
        product(small, small)
        product(small, small)
    assert profile.timing.loads == {0, 1} and profile.configurations == 2
    assert profile.timing.configuration_seconds == pytest.approx(2 * 4.9e-3)


def test_calls_that_do_not_run_change_nothing() -> None:
    @npu.jit
    def increment(x):
        x[:] = x + 1

    on_host, on_device = np.ones(40, np.float32), npu.to_device(np.ones(40, np.float32))
    with npu.profile() as outer, npu.profile(run=False) as inner, npu.options(check=True):
        increment(on_host)
        increment(on_device)
    assert (on_host == 1).all() and (on_device.numpy() == 1).all()
    assert (outer.dispatches, outer.modelled_seconds, inner.dispatches) == (0, 0, 2)
    increment(on_device)
    assert (on_device.numpy() == 2).all()


def test_nothing_is_modelled_until_asked_and_repeats_only_once(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    runs, run = [], TimingModel.run
    monkeypatch.setattr(TimingModel, "run", lambda *given: runs.append(given) or run(*given))
    with npu.profile() as profile:
        for _ in range(3):
            product(ones(8, 8), ones(8, 8))
    assert not runs
    assert profile.modelled_seconds == profile.modelled_seconds
    assert (len(runs), len(profile.timing.dispatches)) == (1, 3)


def test_a_long_profile_drops_its_streams_and_keeps_its_times(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    def profiled() -> npu.Profile:
        with npu.profile(run=False) as profile:
            for rows in (8, 100):
                product(ones(rows, 8), ones(8, 8))
        return profile

    expected = profiled().modelled_seconds
    monkeypatch.setattr(modelling, "KEPT_STREAM_BYTES", 1)
    assert profiled().modelled_seconds == expected
    with pytest.raises(npu.NpuError, match="too many dispatches for a trace"):
        profiled().save_trace(tmp_path / "trace.json")


def test_the_trace_has_a_track_for_each_core_and_channel(tmp_path: Path) -> None:
    with npu.options(target="npu1"), npu.profile(run=False) as profile:
        for _ in range(2):
            product(ones(512, 256), ones(256, 512))
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[names[event["tid"]]].append((event["ts"], event["ts"] + event["dur"]))
    first = profile.timing.dispatches[0]
    assert set(tracks) >= {"steps", "instruction stream", "core (3, 5)", "shim (0, 0) MM2S 0"}
    assert set(tracks) >= set(map(str, first.busy))
    for slices in tracks.values():
        assert all(one[1] <= other[0] + 1e-6 for one, other in pairwise(sorted(slices)))
    assert tracks["host"][-1][1] == pytest.approx(profile.modelled_seconds * 1e6)
    busy = sum(end - start for start, end in tracks["core (0, 2)"])
    assert busy == pytest.approx(2 * first.busy[0, 2] * 1e6, rel=0.02)


def test_sim_writes_a_trace_and_a_picture_in_which_names_stay_text(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    design, trace, picture = (tmp_path / name for name in ("aie.mlir", "t.json", "a.svg"))
    text = SAMPLE.read_text()
    name = text.partition('"aie.buffer"')[2].partition('sym_name = "')[2].partition('"')[0]
    design.write_text(text.replace(f'"{name}"', '"<script>&"'))
    flags = ["--timing", "--trace", str(trace), "--picture", str(picture)]
    assert main(["sim", str(design), *flags]) == 0
    printed = capsys.readouterr().out
    assert "modelled time" in printed and "aie.mlir:" in printed and "Known error" in printed
    assert any(event["name"] == "compute" for event in json.loads(trace.read_text())["traceEvents"])
    svg = ElementTree.parse(picture).getroot()
    titles = [title.text or "" for title in svg.iter(f"{SVG}title")]
    assert any("<script>&" in title for title in titles) and not list(svg.iter(f"{SVG}script"))
    flows = [group for group in svg.iter(f"{SVG}g") if group.get("class") == "flow"]
    assert len(flows) == text.count('"aie.flow"')


def test_run_reports_a_file_that_it_cannot_write(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    (tmp_path / "k.npu").write_text("kernel twice(x: f32[64]):\n    return x + x\n")
    assert main(["run", str(tmp_path / "k.npu"), "--trace", str(tmp_path / "no" / "t.json")]) == 1
    assert "cannot write" in capsys.readouterr().err
