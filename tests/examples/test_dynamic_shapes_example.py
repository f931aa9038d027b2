"""examples/dynamic_shapes.py, also at sizes that leave a partial last tile."""

import dynamic_shapes as example
import numpy as np
import pytest

import npuc as npu

RAGGED = {
    "times_two": [(1,), (5,), (37,)],
    "softmax": [(1,), (5,), (37,)],
    "attention": [(1, 16, 8), (5, 16, 8), (37, 16, 8)],
    "add": [(13, 257), (1, 1), (37, 64)],
}


def test_every_case_passes(target, capsys):
    example.main(["--target", target])
    assert len(capsys.readouterr().out.splitlines()) == 9


@pytest.mark.parametrize("name", RAGGED)
def test_partial_tiles_need_no_compilation(target, name):
    run, _, tolerance = example.CASES[name]
    with npu.options(target=target):
        run(*RAGGED[name][0])
        with npu.profile() as profile:
            for sizes in RAGGED[name]:
                np.testing.assert_allclose(*run(*sizes), rtol=tolerance, atol=tolerance)
    assert (profile.compilations, profile.configurations, profile.dispatches) == (0, 0, 3)


def test_the_configuration_does_not_depend_on_sizes():
    def configuration(rows, columns):
        a, b, out = np.zeros((3, rows, columns), np.float16)
        kernel = npu.jit(example.add)  # A new kernel, with nothing compiled.
        (dispatch,) = kernel.compile(a, b, out, 8, 64).dispatches(a, b, out, 8, 64)
        return dispatch.configuration.text

    assert configuration(8, 64) == configuration(13, 257)


def test_a_users_small_tiles_spread_over_the_array():
    with npu.profile() as profile:
        example.run_times_two(1024)
    assert profile.cores == 32


def test_one_case_or_the_list(capsys):
    example.main(["--list"])
    example.main(["add", "--device", "sim"])
    assert [line[:3] for line in capsys.readouterr().out.splitlines()[3:]] == ["add"] * 3
    with pytest.raises(SystemExit):
        example.main(["subtract"])
    assert "no case 'subtract'" in capsys.readouterr().err
