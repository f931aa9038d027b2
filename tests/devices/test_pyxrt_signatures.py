"""Holds the double to the real pyxrt, where that imports. It needs no NPU, and not npuc either:

pytest --noconftest tests/devices/test_pyxrt_signatures.py
"""

import ast
import re
from pathlib import Path

import pytest

pyxrt = pytest.importorskip("pyxrt")

DOUBLE = Path(__file__).with_name("pyxrt_double.py").read_text()
CLASSES = {
    "Device": "device",
    "Xclbin": "xclbin",
    "HwContext": "hw_context",
    "Kernel": "kernel",
    "Bo": "bo",
    "Run": "run",
}
TYPES = CLASSES | {
    "Uuid": "uuid",
    "Flags": "flags",
    "Sync": "xclBOSyncDirection",
    "State": "ert_cmd_state",
    "Info": "xrt_info_device",
}
METHODS = [
    (owner.name, method)
    for owner in ast.parse(DOUBLE).body
    if isinstance(owner, ast.ClassDef) and owner.name in CLASSES
    for method in owner.body
    if isinstance(method, ast.FunctionDef)
    and re.fullmatch(r"[a-z]\w*|__(init|call)__", method.name)
    if (owner.name, method.name) != ("Run", "__init__")
]


def type_of(annotation):
    name = re.findall(r"\w+", ast.unparse(annotation))[0]
    return TYPES.get(name, name)


@pytest.mark.parametrize(("owner", "method"), METHODS, ids=lambda each: getattr(each, "name", each))
def test_each_call_has_a_real_overload(owner, method):
    text = getattr(getattr(pyxrt, CLASSES[owner]), method.name).__doc__
    text = re.sub(r"pyxrt\.(bo\.)?|xrt::|typing\.Supports", "", text).lower()
    real = [
        (re.findall(r": (\w+)", parameters)[1:], result)
        for parameters, result in re.findall(r"\((self: .*)\) -> (\w+)", text)
    ]
    given = [*method.args.posonlyargs, *method.args.args][1:]
    ours = [type_of(each.annotation).lower() for each in given if each.arg != "hardware"]
    assert (ours, type_of(method.returns).lower()) in real


def test_each_constant_is_real():
    for state in ("COMPLETED", "ERROR", "ABORT", "TIMEOUT", "NORESPONSE"):
        assert f'"{state}"' in DOUBLE
        assert hasattr(pyxrt.ert_cmd_state, f"ERT_CMD_STATE_{state}")
    assert " ".join(pyxrt.bo.flags.__members__) in DOUBLE
    assert set(re.findall(r"XCL_BO_\w+", DOUBLE)) <= set(pyxrt.xclBOSyncDirection.__members__)
    assert pyxrt.bo.cacheable != pyxrt.bo.host_only
    assert isinstance(pyxrt.xrt_info_device.name, pyxrt.xrt_info_device)
