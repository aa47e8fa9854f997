import pytest

from metatf import MetaTFError
from metatf._install import check_logic_libraries


def test_a_look_alike_distribution_is_reported_with_its_repair(tmp_path, monkeypatch):
    check_logic_libraries()
    (tmp_path / "kanren-0.2.3.dist-info").mkdir()
    (tmp_path / "kanren-0.2.3.dist-info" / "METADATA").write_text("Name: kanren\nVersion: 0.2.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MetaTFError, match=r"pip uninstall -y kanren\n.*miniKanren"):
        check_logic_libraries()
