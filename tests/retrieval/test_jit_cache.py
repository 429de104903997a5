import runpy

import pytest

MODULE_SOURCE = """
from sepmelody.runtime.jit import jit_compile

@jit_compile
def double_value(x):
    return 2 * x
"""


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_compile_with_or_without_a_writable_cache(tmp_path, monkeypatch, writable):
    (tmp_path / "kernels.py").write_text(MODULE_SOURCE)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    if not writable:  # unlike permissions, a file at the directory's path also blocks root
        (tmp_path / "__pycache__").touch()
        for variable in ("HOME", "XDG_CACHE_HOME"):
            monkeypatch.setenv(variable, str(tmp_path / "__pycache__"))
    assert runpy.run_path(str(tmp_path / "kernels.py"))["double_value"](21) == 42
    assert any(tmp_path.rglob("*.nbi")) == writable
